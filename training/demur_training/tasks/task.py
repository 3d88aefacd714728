"""What the offline package needs from a task. Each task's folder has one subclass."""

from typing import ClassVar

from demur.tasks import TaskName


class OfflineTask:
    name: ClassVar[TaskName]

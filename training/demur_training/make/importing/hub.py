"""Opening `hf:NAME`, `timm:NAME`, or a folder saved by transformers or timm.

torch and the two libraries are imported only once a model needs them.
"""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from demur.core.errors import DemurError, ExportError, OptionError
from demur.tasks import DEFAULT_TASK, TaskName
from demur.tasks import TASKS as SERVED
from demur_training.extras import require_extra
from demur_training.graphs.class_names import choose_classes
from demur_training.graphs.network import Network
from demur_training.make.importing.hub_files import ModelFiles
from demur_training.options import ImportOptions
from demur_training.tasks import TASKS, task_of_detectors

PREFIXES = ("hf:", "timm:")
ONNX_ONLY = ("size", "mean", "std", "bgr", "resize", "output", "values")


def is_hub_model(model: str) -> bool:
    return model.startswith(PREFIXES) or Path(model).is_dir()


def task_in_config(model: str) -> TaskName | None:
    """The task that a hub model's config.json names."""
    with _one_line(f"{model} cannot be loaded"):
        return _task_in(_find(model)[0])


def _task_in(files: ModelFiles) -> TaskName | None:
    if "ForObjectDetection" in str(files.config.get("architectures")):
        return task_of_detectors(None)
    stated = files.config.get("problem_type") or ""
    return next((t.name for t in TASKS.values() if t.importer.problem_type == stated), None)


def open_hub(options: ImportOptions, data_classes: Sequence[str] | None) -> Network:
    for flag in ONNX_ONLY:
        if getattr(options, flag) is not None:
            raise OptionError(
                f"--{flag} is for ONNX files; a model of transformers or timm says itself what it "
                "takes and gives."
            )
    with _one_line(f"{options.model} cannot be loaded"):
        files, registered_name = _find(options.model)
        task = options.task or _task_in(files) or DEFAULT_TASK
        if _task_in(files) not in (None, task):
            raise OptionError(
                f"The model in {files.name} is for --task {_task_in(files)}, and not for {task}."
            )
        if "architecture" in files.config:
            require_extra("timm")
            from demur_training.make.importing.hub_timm import load_timm

            model = load_timm(files, registered_name)
        else:
            require_extra("hf")
            from demur_training.make.importing.hub_transformers import load_transformers

            model = load_transformers(files)
    if model.box_reader:
        from demur_training.make.importing.hub_detectors import open_detector

        with _one_line(f"{options.model} cannot be exported to ONNX"):
            return open_detector(model, files.origin, task, options, data_classes)
    from demur_training.make.importing.hub_graph import export_graph

    notes = [model.input.describe()]
    if model.classes_note and not options.classes:
        notes.append(model.classes_note)
    count = max(model.outputs, SERVED[task].class_counts.start)
    if count > model.outputs:
        notes.append("Assuming that the one output is the logit of the second of two classes.")
    classes = choose_classes(count, model.classes, options, data_classes, notes)
    preprocessing = model.input.preprocessing.model_copy(
        update={"intensity_range": options.intensity_range}
    )
    with _one_line(f"{options.model} cannot be exported to ONNX"):
        graph = export_graph(model, count)
    return Network(graph, classes, preprocessing, files.origin, task, tuple(notes))


def _find(model: str) -> tuple[ModelFiles, str | None]:
    """The model's files, and its name if it was asked for as one of timm's own."""
    library, name = "", model
    if model.startswith(PREFIXES):
        library, _, name = model.partition(":")
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return ModelFiles.in_folder(folder), None
    require_extra(library)
    if library == "hf" or "/" in name:
        return ModelFiles.from_hub(model, name), None
    from demur_training.make.importing.hub_timm import repository_of

    return ModelFiles.from_hub(model, repository_of(name)), name


@contextmanager
def _one_line(failure: str) -> Iterator[None]:
    """Silence the libraries, and turn what they raise into one line that starts with `failure`."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except DemurError:
        raise
    except Exception as error:  # Damaged files make them raise nearly anything.
        cause = " ".join(str(error).split()).rstrip(".")[:300] or type(error).__name__
        raise ExportError(f"{failure}: {cause}.") from error
    finally:
        logging.disable(logging.NOTSET)

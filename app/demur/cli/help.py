"""`--help` for the commands with many flags: the usual ones first, and the rest by subject."""

from typing import Any

from typer.core import TyperCommand

from demur.cli.data_options import FLAGS

# Flags go by the names of their parameters.
USUAL = {
    "serve": ("model_store", "port"),
    "predict": ("model", "policy", "format", "out"),
    "watch": ("url", "out", "once", "model", "policy", "tag"),
    "train": ("out", "minutes", "net", "task"),
    "import": ("out", "data", "classes", "mean", "std"),
    "calibrate": ("rule", "max_error", "max_referred", "default", "out"),
    "evaluate": ("out",),
    "compare": ("out", "policy"),
    "tune": ("out", "views", "int8"),
    "retrain": ("minutes", "data", "model_store"),
}
SUBJECTS = {
    "Masks and numbers": ("task", "min_dice", "tolerance", "second_output"),
    "Limits by class": (
        "max_missed",
        "min_sensitivity",
        "min_specificity",
        "prevalence",
        "always_refer",
    ),
    "Costs": ("review_cost", "error_cost"),
    "The policy": ("name", "score", "confidence", "fast", "set_coverage", "set_per_class"),
    "Training": (
        "net",
        "freeze",
        "earlier_run",
        "epochs",
        "training_images",
        "batch_size",
        "optimiser",
        "augment",
    ),
    "The model's input and output": (
        "size",
        "colour",
        "bgr",
        "resize",
        "intensity_range",
        "output",
        "values",
    ),
    "Draws and speed": (
        "draws",
        "noise",
        "rate",
        "noise_from",
        "samples",
        "views",
        "members",
        "then",
        "int8",
    ),
    "Unfamiliar images": ("unfamiliar", "max_unfamiliar", "keep_examples"),
    "Reading the data": (*FLAGS, "tag_column", "classes", "skip_unreadable"),
    "Names and studies": ("match", "reference", "group", "studies", "quiet"),
    "The report": ("no_images", "sweep_images"),
    "Deployment": ("host", "database", "workers"),
    "Assessing elsewhere": ("url", "no_queue", "ray", "ray_gpus"),
}
FIRST_HEADINGS, LAST_HEADING = ("Arguments", "Options"), "Other options"


class CommandWithHeadings(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {
            heading: [] for heading in (*FIRST_HEADINGS, *SUBJECTS, LAST_HEADING)
        }
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if record is not None:
                sections[self._heading(parameter)].append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)

    def _heading(self, parameter: Any) -> str:
        if parameter.param_type_name == "argument":
            return "Arguments"
        if self.name not in USUAL or parameter.name in USUAL[self.name]:
            return "Options"
        subjects = (subject for subject, names in SUBJECTS.items() if parameter.name in names)
        return next(subjects, LAST_HEADING)

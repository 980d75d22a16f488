"""Tells a checkpoint's training state, such as an optimizer's moments, from its model."""

import re
from collections.abc import Collection

_NAMES = re.compile(
    r"(\w+_)?optim(i[sz]ers?)?(_?\d+|_[a-z]|_states?(_dict)?)?|optimi[sz]er_\w+|opt_states?(_dict)?"
    r"|lr_schedulers?|dataloader|(\w+_)?rng(_\w+)?",
    re.IGNORECASE,
)
# These also name parts of models, such as OPT, so they count only as a key of the file's own dict.
_OUTER_NAMES = re.compile(r"(\w+_)?opts?(_?\d+|_[a-z])?|optim_\w+|(\w+_)?(scheduler|scaler)(_\w+)?")
# What torch's optimizers call their state, for files that have lost `param_groups`.
_MOMENTS = re.compile(
    r"(max_)?exp_avg\w*|exp_inf|momentum_buffer|square_avg|acc_delta|grad_avg|(row|col)_var"
)
# torchtitan's counters, and the pickled bytes in which TransformerEngine keeps its FP8 scales.
_NOT_PARAMETERS = re.compile(r"(\w+\.)?train_state\.\w+|(.*\.)?_extra_state")


def training_state(names: Collection[str], outer: Collection[str] = ()) -> dict[str, str]:
    """Map each of the dotted `names` that is not the model's to the part that holds it.

    `names` includes what is not a tensor, as every torch optimizer is known by its `param_groups`.
    `outer` are the keys of the file's own dict that hold further dicts or lists.
    """
    holders = {name for name in outer if _OUTER_NAMES.fullmatch(name)}
    for name in names:
        parts = name.split(".")
        for depth, part in enumerate(parts):
            if depth < 2 and _NAMES.fullmatch(part):
                holders.add(".".join(parts[: depth + 1]))
            elif part == "param_groups":
                # An optimizer's dict can have been merged with the model's.
                holders |= {".".join([*parts[:depth], key]) for key in ("state", "param_groups")}
            elif _MOMENTS.fullmatch(part):
                numbered = depth > 1 and parts[depth - 2] == "state" and parts[depth - 1].isdigit()
                holders.add(".".join(parts[: depth - 1 if numbered else depth + 1]))
        if _NOT_PARAMETERS.fullmatch(name):
            holders.add(name)
    found = {}
    for name in names:
        parts = name.split(".")
        prefixes = (".".join(parts[: depth + 1]) for depth in range(len(parts)))
        if holder := next((prefix for prefix in prefixes if prefix in holders), None):
            found[name] = holder
    return found

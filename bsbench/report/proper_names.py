"""The optimizers' names as their papers spell them, for whatever a reader of a paper sees."""

import re

PROPER = {
    name.lower(): name
    for name in (
        *("Bsadam", "SGD", "SGDM", "Nesterov", "Adagrad", "RMSprop", "Adam", "AdamW", "AMSGrad"),
        *("Muon", "SOAP", "Prodigy", "Lion", "AdEMAMix", "MARS", "PR", "PR+", "MPR+"),
    )
} | {"schedulefree": "Schedule-Free"}


def proper(label: str) -> str:
    """Return a label that starts with an optimizer's name, such as `sgdm lr=0.1`, respelt."""
    return re.sub(r"^\S+", lambda name: PROPER.get(name[0], name[0]), label)

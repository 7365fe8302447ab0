"""What `accelerate` makes of pytorch-crf's module. Only that imports this, as it needs torchcrf."""

import torchcrf

from surekern.nn.crf import CRF


class SwitchedCRF(CRF, torchcrf.CRF):  # type: ignore[misc]
    """Still a `torchcrf.CRF`, with the private methods that its users call."""

    __module__ = "surekern.nn"

    def __init__(self, num_tags: int, batch_first: bool = False) -> None:
        torchcrf.CRF.__init__(self, num_tags, batch_first)

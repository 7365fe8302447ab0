"""Frozen models. Pickles name `FusedForward` and the `refuse_` functions here."""

from surekern.nn.frozen.errors import int8_errors
from surekern.nn.frozen.freezing import freeze
from surekern.nn.frozen.fusion import FusedForward
from surekern.nn.frozen.refusals import refuse_save_pretrained, refuse_training

__all__ = ["FusedForward", "freeze", "int8_errors", "refuse_save_pretrained", "refuse_training"]

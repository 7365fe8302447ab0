"""The JSON that `list`, `check` and `bench` print, and the HTML page reads.

Users' scripts depend on these keys, so they are spelled out and never taken from a field's name.
"""

from typing import TYPE_CHECKING, Any

from surekern.core.registry import Kernel

if TYPE_CHECKING:
    from surekern.bench.sweep import Gap, Growth
    from surekern.bench.verdicts import Verdict
    from surekern.bench.workload import Measurement
    from surekern.testing import Failure


def serialize_kernel(kernel: Kernel) -> dict[str, Any]:
    return {
        "op": kernel.op,
        "target": kernel.target,
        "instruction_set": kernel.instruction_set,
        "precision": kernel.precision,
        "layout": kernel.layout,
        "name": kernel.name,
    }


def serialize_failure(failure: "Failure") -> dict[str, Any]:
    error_map = failure.error_map
    return {
        "kind": failure.kind.value,
        "case": failure.case,
        "fill": failure.fill,
        "message": failure.message,
        "error_map": error_map and {"shape": error_map.shape, "cells": error_map.cells},
    }


def serialize_measurement(measurement: "Measurement") -> dict[str, Any]:
    return {
        "work": measurement.target.work,
        "speed_up": measurement.speed_up,
        "shape": measurement.shape,
        "fresh": measurement.fresh,
        "tiny": measurement.tiny,
        "ours_us": measurement.ours_us,
        "peers_us": measurement.peers_us,
        "plugins_us": measurement.plugins_us,
        "share_of_limit": measurement.share_of_limit,
        "work_bytes": measurement.work_bytes,
        "allowed_bytes": measurement.allowed_bytes,
    }


def serialize_verdict(verdict: "Verdict") -> dict[str, Any]:
    return {
        "work": verdict.work,
        "listed_mean": verdict.listed_mean,
        "fresh_mean": verdict.fresh_mean,
        "mean": verdict.mean,
        "least": verdict.least,
        "target_mean": verdict.target_mean,
        "target_floor": verdict.target_floor,
        "misses": verdict.misses,
    }


def serialize_gap(gap: "Gap") -> dict[str, Any]:
    return {"work": gap.work, "shape": gap.shape, "ours_us": gap.ours_us, "bar_us": gap.bar_us}


def serialize_growth(growth: "Growth") -> dict[str, Any]:
    return {
        "work": growth.work,
        "shape": growth.shape,
        "job": growth.job,
        "limit": growth.limit,
        "time": growth.time,
        "memory": growth.memory,
        "ok": growth.ok,
    }

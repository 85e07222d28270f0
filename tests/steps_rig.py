"""Layers that change from step to step, and all that a step may change."""

from rig import parameters

NORM = 'layer { name: "norm" type: "BatchNorm" bottom: "x" top: "x" }\n'
DROPOUT = """layer { name: "drop" type: "Dropout" bottom: "x" top: "x"
  dropout_param { dropout_ratio: 0.25 } }\n"""


def whole_state(solver):
    history = [blob.data.tobytes() for blob in solver._history]
    return solver.iter, parameters(solver.net).tobytes(), history

"""Reading and interrupting runs, for the tests of training."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest

from centerloss.files import read_json
from centerloss.training.watching import History


@contextmanager
def stopped_at(step):
    """Within this block, Ctrl-C comes as training passes that step."""
    add = History.add

    def interrupt(history, name, now, value):
        if now == step:
            raise KeyboardInterrupt
        add(history, name, now, value)

    with patch.object(History, "add", interrupt), pytest.raises(KeyboardInterrupt):
        yield


def history(run):
    return read_json(run / "history.json")

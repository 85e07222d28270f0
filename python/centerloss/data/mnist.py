"""Old names, until their callers have moved."""

import sys

from centerloss.data.readers import mnist
from centerloss.data.readers.mnist import FORMAT as FORMAT
from centerloss.data.readers.mnist import bundled_digits as bundled_digits

sys.modules[__name__] = mnist

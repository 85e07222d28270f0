"""A model for other runtimes."""

from centerloss.export.caffe import export as export

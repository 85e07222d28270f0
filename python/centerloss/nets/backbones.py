"""Moved to nets/body.py and backbones/."""

from centerloss.nets.body import Body as Body
from centerloss.nets.body import build_body as build_body

"""From an image file to a net's pixels.

These files ship with an exported model, so they import nothing else of the toolkit.
"""

from pathlib import Path

FILES = sorted(Path(__file__).parent.glob("prepare*.py"))

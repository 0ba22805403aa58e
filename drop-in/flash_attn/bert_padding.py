"""Between a padded batch and packed sequences."""

from hipattn.bert_padding import *  # noqa: F403

__path__: list[str] = []  # see _missing.py

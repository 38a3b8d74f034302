"""The options of every command. This imports nothing heavy, so that --help is instant.

A field is a flag, an API keyword and, for training and detection, a stored key. Each class checks its combinations of
flags in `__post_init__`; a job checks only what depends on a file's content.
"""

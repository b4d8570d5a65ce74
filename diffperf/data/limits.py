"""Size limits for input data. docs/data.md says what each one bounds."""

PIXELS = 2**26  # Below the size at which Pillow starts to warn.
SIDE = 8192
FILE_BYTES = 2**29
FILES = 20_000_000
DIRECTORY_DEPTH = 32
ZIP_INDEX_BYTES = 2**30
NPZ_BYTES = 2**34
IDX_BYTES = 2**31
CIFAR_BYTES = 2**29
CIFAR_MEMBERS = 1000
JSON_BYTES = 2**28
CLASSES = 100_000
CAPTION_BYTES = 2**20

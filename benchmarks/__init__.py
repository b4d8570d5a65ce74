"""diffperf beside plain PyTorch: `pytest benchmarks/ --benchmark-only`. `cases.py` lists what is measured."""

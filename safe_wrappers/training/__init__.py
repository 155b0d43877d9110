"""Training, saving and evaluating agents: what `train.py` and `eval.py` do."""

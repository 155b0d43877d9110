import os

os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")  # kernels index raw memory, so have every index checked

import hypothesis
import torch

torch.set_num_threads(1)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

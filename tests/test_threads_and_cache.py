"""Threads, and a cache in trouble. What could crash the interpreter runs in a process of its own."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from toys import double_integrator

import safe_wrappers as sw


@pytest.fixture(autouse=True)
def _switch_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def together(job, count=8):
    start = threading.Barrier(count)

    def run(index):
        start.wait()
        return job(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_eight_threads_make_a_new_filters_first_calls():
    def build():
        return sw.DYSFilter(double_integrator(lambda x: 1.25 - x[0]))

    def job(flt, index):
        states = np.random.default_rng(index).uniform(-0.5, 0.5, (1 + 40 * (index % 2), 2))
        x = torch.tensor(states, requires_grad=index % 4 == 3)
        actions = flt(x, torch.ones(len(x), 1, dtype=x.dtype)).action
        slopes = torch.autograd.grad(actions.sum(), x)[0] if x.requires_grad else x
        return np.c_[actions.detach(), flt.certifies(states), slopes]

    shared, alone = build(), build()
    for index, answer in enumerate(together(lambda index: job(shared, index))):
        np.testing.assert_array_equal(answer, job(alone, index))


@pytest.mark.filterwarnings("ignore::safe_wrappers.SlowModelWarning")
def test_threads_build_and_call_systems_and_no_other_thread_can_tell():
    seen, busy = set(), threading.Event()

    def look():
        while not busy.wait(1e-3):
            seen.add((torch.get_default_dtype(), torch.zeros(1).dtype, torch.is_grad_enabled()))

    def job(index):
        def h0(x):
            return index + 0.1 - x[0] if index % 2 or x[0] < 1e9 else x[0]

        flt = sw.DYSFilter(double_integrator(h0), alpha=1, guard=False)
        return [flt.rows([0.0, speed])[1].item() for speed in (0.0, 1.0)]

    (onlooker := threading.Thread(target=look)).start()
    try:
        answers = together(job, 6)
    finally:
        busy.set()
        onlooker.join()
    np.testing.assert_allclose(answers, [[index + 0.1, index + 0.1 - 2] for index in range(6)], rtol=1e-14)
    assert seen == {(torch.float32, torch.float32, True)}


def test_two_threads_share_a_mujoco_filter():
    flt = sw.DYSFilter(sw.simulated_system(gym.make("InvertedPendulum-v5"), lambda x: 0.2 - x[1].abs()))

    def job(index):
        states = np.random.default_rng(index).uniform(-0.05, 0.05, (6, 4))
        return [flt(state, np.array([3.0])).action for state in states]

    np.testing.assert_allclose(together(job, 2), [job(0), job(1)], atol=1e-6)


def run(code, **variables):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "0"} | variables
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


UNCHECKED = [
    "test_project.py",
    "test_layer.py::test_sparse_rows_and_their_dense_form_agree_with_daqp",
    "test_layer.py::test_gradients_through_sparse_rows_weights_and_shared_arguments",
    "test_guard.py::test_it_certifies_nearly_all_of_the_viable_set_and_nothing_else",
    "test_swarm_filter.py::test_the_answer_is_daqps_on_rows_for_all_pairs",
    "test_seams.py::test_a_swarms_least_margin_includes_its_pairs",
    "test_randomisation.py::test_a_native_vector_lists_a_system_for_each_row",
    "test_threads_and_cache.py::test_eight_threads_make_a_new_filters_first_calls",
]


def test_the_kernels_pass_as_they_ship_without_bounds_checks():
    code = f"import numba, pytest; print(numba.config.BOUNDSCHECK); raise SystemExit(pytest.main({UNCHECKED}))"
    assert run(code).stdout.startswith("0")


MARGINS = """
import os, resource, shutil, signal, sys, torch, safe_wrappers as sw
def margin(wall):
    return sw.System(lambda x: 0 * x, lambda x: torch.eye(1), lambda x: wall - x, state_dim=1, dt=0.1).margins([0.5])
{}
assert margin(2.0) == 1.5 and not {{"pygame", "stable_baselines3"}} & set(sys.modules)
"""


def compiles(cache, before=""):
    return run(MARGINS.format(before), SAFE_WRAPPERS_CACHE=str(cache)).stderr.count("compiling")


def test_machine_code_is_compiled_once_and_again_if_a_file_is_damaged(tmp_path):
    assert (compiles(tmp_path), compiles(tmp_path)) == (1, 0)
    files = sorted(tmp_path.iterdir())
    assert len(files) == 2  # a numba kernel, and a routine
    for damage in (lambda data: b"", lambda data: data[:200], lambda data: data[:300] + bytes(len(data) - 300)):
        for path in files:
            path.write_bytes(damage(path.read_bytes()))
        assert compiles(tmp_path) == 1
    assert compiles(tmp_path) == 0


def test_a_cache_that_is_deleted_full_or_no_folder_costs_a_compile(tmp_path):
    assert compiles(tmp_path / "deleted", "margin(1.0); shutil.rmtree(os.environ['SAFE_WRAPPERS_CACHE'])") == 1
    full = "signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert compiles(tmp_path / "full", full) == 1
    assert not list((tmp_path / "full").iterdir())
    assert compiles(next((tmp_path / "deleted").iterdir()) / "no folder") == 1

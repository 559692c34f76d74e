"""Timing and peak memory, for the benchmarks."""

import multiprocessing
import platform
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import torch


def seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def interleaved(
    jobs: Mapping[str, Callable[[], Any]], rounds: int, before: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Each job's median time. The jobs take turns after one warm-up round, so that drift hits them alike."""

    def turn(job: Callable[[], Any]) -> float:
        before()
        return seconds(job)

    times = [{name: turn(job) for name, job in jobs.items()} for _ in range(rounds + 1)][1:]
    return {name: statistics.median(each[name] for each in times) for name in jobs}


def peak_megabytes(job: Callable[[], Any]) -> float:
    """The process's largest resident size while `job` runs, read every millisecond."""
    process, done = psutil.Process(), threading.Event()
    readings = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.001):
            readings[0] = max(readings[0], process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    try:
        job()
    finally:
        done.set()
        watcher.join()
    return readings[0] / 1e6


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """Run a measurement where no earlier one has shaped the heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def machine(device: str = "cpu") -> str:
    where = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU"
    return f"{where}, {torch.get_num_threads()} threads, torch {torch.__version__}"

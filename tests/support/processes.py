"""Running a function in a new process, or on several CPU ranks that communicate over the loopback interface."""

import multiprocessing
import os
import socket

import torch


def _run_rank(rank, process_count, port, function, args):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(process_count), LOCAL_WORLD_SIZE=str(process_count)
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME=socket.if_nameindex()[0][1])
    os.environ.update(LOCAL_SIZE=str(process_count), CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", f"file://{args[0]}/rendezvous-{port}", rank=rank, world_size=process_count
    )
    function(*args)
    torch.distributed.destroy_process_group()


def _start_processes(process_count, function, *args):
    """Start the processes from a fork server that has imported the libraries."""
    multiprocessing.set_forkserver_preload(["transformers.models.llama.modeling_llama", "numba", "hf_lowbit"])
    torch.multiprocessing.start_processes(function, args, process_count, start_method="forkserver")


def _call_function(_, function, args):
    function(*args)


def run_in_new_process(function, *args):
    _start_processes(1, _call_function, function, args)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_on_ranks(process_count, function, directory, *args):
    """Call `function(directory, *args)` on each rank."""
    _start_processes(process_count, _run_rank, process_count, find_free_port(), function, (directory, *args))

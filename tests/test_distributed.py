import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import mxnet as mx
import numpy as np
import pytest

from helpers import ROOT, assert_all_close, assert_close


@pytest.mark.skipif(not mx.runtime.Features().is_enabled("DIST_KVSTORE"), reason="needs kvstore")
def test_two_workers_draw_different_noise_and_end_with_equal_parameters(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": "2",
    }
    command = [sys.executable, ROOT / "examples" / "distributed.py", tmp_path / "net"]
    with ExitStack() as stack:
        nodes = []
        for role in ("scheduler", "server", "worker", "worker"):
            environment = {**os.environ, **cluster, "DMLC_ROLE": role}
            node = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
            nodes.append(stack.enter_context(node))
            stack.callback(node.kill)
        outputs = [float(node.communicate(timeout=120)[0]) for node in nodes[2:]]
    first, second = (mx.nd.load(str(tmp_path / f"net-{rank}.params")) for rank in range(2))
    assert_all_close(list(first.values()), list(second.values()), 0)
    assert_close(first["weight"], np.ones((1, 4)), 0.05)
    assert outputs[0] != outputs[1]

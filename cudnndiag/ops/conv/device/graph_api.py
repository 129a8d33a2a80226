from contextlib import ExitStack

from cudnndiag.ops.conv.conv import Conv
from cudnndiag.ops.conv.graphs import graph_of
from cudnndiag.worker.backend import Backend
from cudnndiag.worker.engines import EnginePlanner
from cudnndiag.worker.library import Cudnn


def graph_planner(cudnn: Cudnn, conv: Conv, cleanup: ExitStack) -> EnginePlanner:
    return EnginePlanner(Backend(cudnn, cleanup), graph_of(conv))

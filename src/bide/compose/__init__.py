"""Flows whose shape is known: graphs, chains and workflows. Each node is a step of a durable run."""

from bide.compose.chain import Chain
from bide.compose.components import RunTools
from bide.compose.control import Ask, Join, Passthrough
from bide.compose.flow import Flow
from bide.compose.generate import Generate
from bide.compose.graph import Graph
from bide.compose.nodes import Map, NodeOptions
from bide.compose.parts import END, START, RetryPolicy
from bide.compose.streams import join_chunks
from bide.compose.workflow import From, Workflow
from bide.errors import InvalidGraph, InvalidInput, InvalidRoute, NodeTimeout, NoOutput, StreamBroken, TooManySteps

__all__ = [
    "END",
    "START",
    "Ask",
    "Chain",
    "Flow",
    "From",
    "Generate",
    "Graph",
    "InvalidGraph",
    "InvalidInput",
    "InvalidRoute",
    "Join",
    "Map",
    "NoOutput",
    "NodeOptions",
    "NodeTimeout",
    "Passthrough",
    "RetryPolicy",
    "RunTools",
    "StreamBroken",
    "TooManySteps",
    "Workflow",
    "join_chunks",
]

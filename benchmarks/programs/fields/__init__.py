"""Forty programs from many fields, written plainly."""

from benchmarks.programs.fields import finance, graphics, graphs, learning, physics, statistics

CASES = finance.CASES | graphics.CASES | graphs.CASES | learning.CASES | physics.CASES | statistics.CASES

"""Counts the library's work, which unlike its time does not depend on the machine."""

import itertools
import os
import sys

import jaxops

PACKAGE = os.path.dirname(jaxops.__file__)


def lines_run(function, package=PACKAGE):
    lines = itertools.count()

    def hook(frame, event, arg):
        if frame.f_code.co_filename.startswith(package):
            next(lines)
            return hook

    previous = sys.gettrace()
    sys.settrace(hook)
    try:
        function()
    finally:
        sys.settrace(previous)
    return next(lines)

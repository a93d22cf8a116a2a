"""Counts the library's work, which unlike its time does not depend on the machine."""

import itertools
import os
import sys

import jaxops


def lines_run(function):
    lines, package = itertools.count(), os.path.dirname(jaxops.__file__)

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

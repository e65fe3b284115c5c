"""Serves localstripe on 127.0.0.1, at the port that is given.

Its own command listens on every address, and writes all its data to a fixed file in /tmp.
"""

import sys

from aiohttp import web
from localstripe import resources, server

resources.Store.dump_to_disk = lambda store: None
web.run_app(server.app, host="127.0.0.1", port=int(sys.argv[1]), print=None)

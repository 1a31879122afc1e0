"""The lock that a thread holds while it builds CVXPY objects on a Dask worker.

CVXPY numbers its objects with an unguarded counter, and a worker may have many threads.
"""

import threading

ONE_AT_A_TIME = threading.RLock()

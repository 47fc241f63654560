"""Running a module on a Ray cluster, as replicas and pipeline stages.

    client.py        in the user's process: cuts the module, and hands requests to the coordinator
    coordinator.py   in a child process, which is the only one that joins Ray as a driver
    worker.py        in Ray actors: each is an ordinary local session on one stage

The coordinator has a process of its own because Ray takes over the one that it runs in: it reads
the environment at import, joins one cluster at a time, replaces signal handlers, can't be
interrupted while it connects, and exits when the head node is lost.
"""

"""This package runs a model's Python and SQL in processes that can reach nothing of the user's.

`client`, `database` and `tools` run in offbeat's process. `server` forks a process for each job, which enters
`confinement` and then runs one of `jobs`. All of those copy the server, so its modules import nothing heavy.
"""

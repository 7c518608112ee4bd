"""What every process of a job shares: errors, logs, threads, storage, the mesh and agreement.

It imports nothing else of this project. Import its modules by name: this file imports none of them, so that
tools without devices start quickly.
"""

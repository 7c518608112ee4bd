"""What every process of a job shares: errors, logs, storage, the mesh and agreement.

Import the modules by name. This file imports none of them, so that tools without devices start quickly.
"""

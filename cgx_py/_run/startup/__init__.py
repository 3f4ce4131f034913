"""`cgx run` puts this folder on PYTHONPATH, so that each Python of the job runs `sitecustomize`.

That reaches the ranks which a script starts itself, and leaves the script as Python would run it.
An install also puts `cgx_run.pth` into site-packages, for a command that replaces PYTHONPATH.
"""

import importlib.util

if not importlib.util.find_spec("mujoco"):
    collect_ignore_glob = ["test_*.py"]

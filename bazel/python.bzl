"""Lets a repository rule put a question to the user's Python."""

PYTHON_VARIABLES = ["PYTHON_BIN_PATH", "PATH"]

def ask_python(repository_ctx, script, arguments, goal, fix):
    """Runs a script and returns the JSON on its last line, or fails with `goal` and `fix`."""
    python = repository_ctx.os.environ.get("PYTHON_BIN_PATH") or "python3"
    result = repository_ctx.execute([python, "-c", script] + arguments)
    if result.return_code != 0:
        fail("Cannot {} with {}. {}\n{}".format(goal, python, fix, result.stderr[-2000:]))
    return json.decode(result.stdout.splitlines()[-1])

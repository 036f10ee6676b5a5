"""A real Airflow on loopback, with its own database and a login."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

ADMIN, VIEWER = "admin", "viewer"
ENDED = ("success", "failed", "skipped", "upstream_failed")
# Their log servers would listen on every interface.
_FLAGS = {"scheduler": ["--skip-serve-logs"], "triggerer": ["--skip-serve-logs"]}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Airflow:
    """`url` serves the UI, where ADMIN and VIEWER log in with `password`."""

    def __init__(self, home, env):
        self.home, self.password, self.processes, port = home, secrets.token_hex(8), {}, free_port()
        self.url, self.token = f"http://127.0.0.1:{port}", None
        settings = {
            "CORE__DAGS_FOLDER": home / "dags",
            "CORE__LOAD_EXAMPLES": "false",
            "CORE__PARALLELISM": 2,
            "CORE__SIMPLE_AUTH_MANAGER_USERS": f"{ADMIN}:admin,{VIEWER}:viewer",
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": home / "passwords.json",
            "CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "CORE__DAGBAG_IMPORT_TIMEOUT": 300,
            "DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home}/airflow.db?timeout=60",
            "API__HOST": "127.0.0.1",
            "API__PORT": port,
            "API__BASE_URL": self.url,
            "API_AUTH__JWT_SECRET": secrets.token_hex(32),
            "WORKERS__EXECUTION_API_TIMEOUT": 60,
        }
        own = {f"AIRFLOW__{name}": str(value) for name, value in settings.items()}
        self.env = os.environ | own | {"AIRFLOW_HOME": str(home)} | env

    def command(self, *arguments):
        done = subprocess.run(["airflow", *arguments], env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
        return done.stdout

    def login(self, user=ADMIN):
        """A bearer token."""
        login = {"username": user, "password": self.password}
        return httpx.post(f"{self.url}/auth/token", json=login, timeout=60, trust_env=False).json()["access_token"]

    def api(self, method, path, body=None):
        """The REST API's answer to ADMIN. `path` follows /api/v2."""
        headers = {"Authorization": f"Bearer {self.token}"}
        url = f"{self.url}/api/v2{path}"
        response = httpx.request(method, url, json=body, headers=headers, timeout=60, trust_env=False)
        assert response.is_success, response.text
        return response.json()

    def trigger(self, dag_id, **conf):
        """Unpause the DAG and start a run. Returns the run's path in the API."""
        self.api("PATCH", f"/dags/{dag_id}", {"is_paused": False})
        run = self.api("POST", f"/dags/{dag_id}/dagRuns", {"logical_date": None, "conf": conf})
        return f"/dags/{dag_id}/dagRuns/{run['dag_run_id']}"

    def task_states(self, run):
        return {task["task_id"]: task["state"] for task in self.api("GET", f"{run}/taskInstances")["task_instances"]}

    def wait_for_task(self, run, task_id, state):
        self.wait(lambda: self.task_states(run)[task_id] in (state, *ENDED), f"{task_id} to be {state}")
        assert self.task_states(run)[task_id] == state, self.logs(f"logs/*/run_id={run.rpartition('/')[2]}/*/*.log")

    def wait_for_run(self, run):
        """Each task's state, once the run has ended."""
        self.wait(lambda: self.api("GET", run)["state"] in ENDED, f"{run} to end")
        return self.task_states(run)

    def xcom(self, run, task_id):
        return self.api("GET", f"{run}/taskInstances/{task_id}/xcomEntries/return_value")["value"]

    def logs(self, pattern="*.log", tail=6000):
        return "\n".join(f"== {path}\n{path.read_text()[-tail:]}" for path in sorted(self.home.glob(pattern)))

    def wait(self, ready, what, seconds=400):
        deadline = time.monotonic() + seconds
        while True:
            with suppress(httpx.TransportError):
                if value := ready():
                    return value
            running = all(process.poll() is None for process in self.processes.values())
            assert running, f"Airflow stopped while we waited for {what}.\n{self.logs()}"
            assert time.monotonic() < deadline, f"Gave up waiting for {what}.\n{self.logs()}"
            time.sleep(0.5)


def _stop(process):
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextmanager
def running_airflow(home, dags=(), components=("scheduler",), env=None):
    """The API server, and any of scheduler, triggerer and dag-processor. The files `dags` are parsed at the start."""
    airflow = Airflow(Path(home), env or {})
    (airflow.home / "dags").mkdir(parents=True, exist_ok=True)
    (airflow.home / "passwords.json").write_text(json.dumps(dict.fromkeys([ADMIN, VIEWER], airflow.password)))
    for path in dags:
        shutil.copy(path, airflow.home / "dags")
    airflow.command("db", "migrate")
    if dags:
        airflow.command("dags", "reserialize")
    with ExitStack() as stack:
        for name in ("api-server", *components):
            log = stack.enter_context((airflow.home / f"{name}.log").open("w"))
            line = ["airflow", name, *_FLAGS.get(name, [])]
            process = subprocess.Popen(line, env=airflow.env, stdout=log, stderr=log, start_new_session=True)
            airflow.processes[name] = process
            stack.callback(_stop, process)
        airflow.token = airflow.wait(airflow.login, "the API server")
        yield airflow

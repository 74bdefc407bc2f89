"""The job queue. DBOS orders the jobs, assigns each to a process, and recovers it after a crash.

A job's row is written in the same transaction as its audit event, and a restore replaces the rows but not the queue.
So workflows are derived from the rows. DBOS allows one instance, and so one open `JobQueue`, in a process.
"""

import threading
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa
from dbos import DBOS, DBOSConfig, SetEnqueueOptions, SetWorkflowAttributes, SetWorkflowID, WorkflowStatus

from gaitdef.gallery.storage.engines import build_sqlite_url, open_engine
from gaitdef.model.kernels import run_in_thread
from gaitdef.service.pipeline.service import Service
from gaitdef.service.storage import jobs
from gaitdef.service.streams.job_run import run_job
from gaitdef.service.streams.recordings import Recordings

_QUEUE_NAME = "recordings"
_APPLICATION_VERSION = "1"  # DBOS runs a workflow only on the version that enqueued it. Any version can resume a job
_POOL_SIZE = 3
_MAX_RECOVERY_ATTEMPTS = 8
_ACTIVE_STATUSES = ("ENQUEUED", "PENDING")
_CRASH_LOOP_ERROR = {
    "code": "job_interrupted",
    "detail": "The service stopped each time that it tried this part of the file.",
}


class JobQueue:
    def __init__(self, service: Service, process_id: str) -> None:
        self._service, self._process_id = service, process_id
        self._stop, self._run_lock = threading.Event(), threading.Lock()
        self._running_job_id: str | None = None
        self._orphaned_job_ids: set[str] = set()
        self._last_priorities: dict[str, int] = {}  # by key name
        self._workflow = DBOS.workflow(name="search_recording", max_recovery_attempts=_MAX_RECOVERY_ATTEMPTS)(
            lambda job_id: self._run_job(job_id)  # DBOS sets attributes on the function, which a method forbids
        )
        config: DBOSConfig = {
            "name": "gaitdef",
            "executor_id": process_id,
            "application_version": _APPLICATION_VERSION,
            "use_listen_notify": False,
            "log_level": "WARNING",
        }
        self._engine: sa.Engine | None = None
        if service.database.path:  # a separate file, so that polling does not contend for the galleries' lock
            (queue_path := service.database.path.with_name("queue.db")).touch(0o600)
            config |= {"system_database_url": build_sqlite_url(queue_path), "sys_db_pool_size": _POOL_SIZE}
        else:
            self._engine = _open_postgres_engine(service.settings.database())
            config["system_database_engine"] = self._engine
        try:
            DBOS(config=config)
            DBOS.launch()
        except BaseException:
            self.close()
            raise

    def synchronize(self, live_process_ids: Collection[str]) -> None:
        """Give each unfinished job exactly one active workflow, and recover those of dead processes."""
        workflows = DBOS.list_workflows(load_input=False, load_output=False)
        with self._service.database.read() as db:  # read second, so that an absent job has really ended
            key_names = jobs.list_unfinished(db)
        active = [workflow for workflow in workflows if workflow.status in _ACTIVE_STATUSES]
        self._recover_workflows([workflow for workflow in active if workflow.status == "PENDING"], live_process_ids)
        obsolete_ids = []
        for workflow in workflows:
            if workflow.status == "MAX_RECOVERY_ATTEMPTS_EXCEEDED" and self._fail_if_stalled(workflow):
                key_names.pop(workflow.workflow_id, None)
            if workflow.status not in _ACTIVE_STATUSES or (
                workflow.status == "ENQUEUED" and workflow.workflow_id not in key_names
            ):
                obsolete_ids.append(workflow.workflow_id)
        if obsolete_ids:
            DBOS.delete_workflows(obsolete_ids)
        self._enqueue_jobs(key_names, active)

    def close(self) -> None:
        was_running = self._run_lock.locked()
        self._stop.set()
        with self._run_lock:  # waits for the running job to stop
            pass
        # A workflow whose outcome is recorded does not count as a crash.
        DBOS.destroy(destroy_registry=True, workflow_completion_timeout_sec=2 if was_running else 0)
        if self._engine:
            self._engine.dispose()

    def _run_job(self, job_id: str) -> None:
        with self._run_lock:
            self._running_job_id = job_id
            try:
                if not self._stop.is_set():
                    run_in_thread(partial(run_job, self._service, job_id, self._stop))
            finally:
                self._running_job_id = None

    def _recover_workflows(self, pending: Sequence[WorkflowStatus], live_process_ids: Collection[str]) -> None:
        """DBOS detects no failures by itself, so this tells it which `pending` workflows no process is running."""
        executor_ids = {workflow.executor_id for workflow in pending if workflow.executor_id}
        DBOS.recover_workflows(list(executor_ids.difference(live_process_ids)))
        # A database failover can lose a workflow's outcome. One that is only starting or ending is not seen twice.
        own_ids = {workflow.workflow_id for workflow in pending if workflow.executor_id == self._process_id}
        orphaned_ids = {job_id for job_id in own_ids if job_id != self._running_job_id}
        if lost_ids := orphaned_ids & self._orphaned_job_ids:
            DBOS.cancel_workflows(list(lost_ids))
        self._orphaned_job_ids = orphaned_ids

    def _fail_if_stalled(self, workflow: WorkflowStatus) -> bool:
        """Fail the job, unless it has saved since `workflow` was enqueued. Returns whether the job was failed."""
        job_id, attributes = workflow.workflow_id, workflow.attributes or {}
        with self._service.database.write() as db:
            is_stalled = jobs.get_saved_seconds(db, job_id) == attributes.get("saved_seconds")
            has_failed = is_stalled and jobs.end_job(db, job_id, None, "failed", error=_CRASH_LOOP_ERROR)
        if has_failed:
            Recordings(self._service.settings).delete(job_id)
        return has_failed

    def _enqueue_jobs(self, key_names: Mapping[str, str], active: Sequence[WorkflowStatus]) -> None:
        """Enqueue each job of `key_names` that has no `active` workflow, by start-time fair queuing.

        A job's priority is one more than that of its key's previous job, and at least that of the job being served.
        Lower priorities run first, so keys alternate and each key's jobs stay in order.
        """
        queue = DBOS.retrieve_queue(_QUEUE_NAME) or DBOS.register_queue(
            _QUEUE_NAME, worker_concurrency=1, polling_interval_sec=0.25
        )
        priorities = {workflow.workflow_id: workflow.priority or 1 for workflow in active}
        current_priority = min(priorities.values(), default=1)
        if not active:
            self._last_priorities.clear()
        for job_id, key_name in key_names.items():
            last_priority = self._last_priorities.get(key_name, 0)
            if job_id not in priorities:
                priorities[job_id] = max(last_priority + 1, current_priority)
                with self._service.database.read() as db:
                    attributes = {"saved_seconds": jobs.get_saved_seconds(db, job_id)}
                with (
                    SetWorkflowID(job_id),  # so two processes may enqueue the same job
                    SetEnqueueOptions(priority=priorities[job_id]),
                    SetWorkflowAttributes(attributes),
                ):
                    queue.enqueue(self._workflow, job_id)
            self._last_priorities[key_name] = max(last_priority, priorities[job_id])


def _open_postgres_engine(url: str) -> sa.Engine:
    """DBOS's default engine has no keepalives or timeouts, so it would wait for ever on a failed primary."""
    engine = open_engine(url, _POOL_SIZE)

    @sa.event.listens_for(engine, "connect")
    def set_idle_timeout(connection: Any, _record: object) -> None:
        connection.execute("SET idle_in_transaction_session_timeout = '30s'")  # frees a frozen replica's locks

    return engine.execution_options(isolation_level="READ COMMITTED")

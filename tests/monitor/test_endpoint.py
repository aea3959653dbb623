import errno
import http.client
import json
import threading
import uuid
from wsgiref.simple_server import make_server
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import pytest

from jobctl import Job, monitor
from tests.lane import needs

PATH = "/monitor/statistics"

pytestmark = pytest.mark.filterwarnings("error::wsgiref.validate.WSGIWarning")


def request(jobs, path=PATH, method="GET", query="", app=monitor.statistics_app):
    environ = {"SCRIPT_NAME": "", "PATH_INFO": path, "QUERY_STRING": query}
    setup_testing_defaults(environ)
    environ["REQUEST_METHOD"] = method
    started = []
    response = validator(app(jobs))(environ, lambda *args: started.extend(args))
    try:
        body = b"".join(response)
    finally:
        response.close()
    return int(started[0][:3]), dict(started[1]), body


def names(jobs):
    return [executor["executor_id"] for executor in json.loads(request(jobs)[2])]


def named_job():
    return Job(name=f"test-{uuid.uuid4().hex}")


@needs("jobs")
def test_a_real_server_gives_mesos_shape():
    with (
        named_job() as job,
        make_server("127.0.0.1", 0, validator(monitor.statistics_app(lambda: [job]))) as server,
    ):
        thread = threading.Thread(target=server.handle_request, daemon=True)
        thread.start()
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request("GET", PATH)
        response = connection.getresponse()
        [executor] = json.load(response)
        connection.close()
        thread.join()
        assert executor.pop("statistics").keys() == monitor.statistics(job).keys()
    assert (response.status, response.getheader("Content-Type")) == (200, "application/json")
    assert executor == {
        "executor_id": job.name,
        "executor_name": job.name,
        "framework_id": "jobctl",
        "source": job.name,
    }


@needs("jobs")
def test_unnamed_jobs_have_ids_that_differ_and_last():
    with Job() as first, Job() as second:
        ids = names(lambda: [first, second])
        assert names(lambda: (job for job in (second, first))) == ids[::-1]
    assert len(set(ids)) == 2


@needs("jobs")
def test_a_job_that_closes_during_a_request_is_left_out(monkeypatch):
    with named_job() as closing, named_job() as staying:
        query = closing.query_memory
        monkeypatch.setattr(closing, "query_memory", lambda: (query(), closing.close())[0])
        assert names(lambda: [closing, staying]) == [staying.name]


@needs("linux", "kernel")
def test_an_opened_job_that_its_owner_has_removed_is_left_out():
    with named_job() as owned, Job.open(owned.name) as opened:
        owned.close()
        assert names(lambda: [opened]) == []


@needs("jobs")
def test_any_other_failure_is_not_passed_off_as_a_closed_job(monkeypatch):
    def fail():
        raise OSError(errno.EMFILE, "Too many open files")

    with Job() as job, pytest.raises(OSError, match="Too many"):
        monkeypatch.setattr(job, "query_memory", fail)
        request(lambda: [job])


def test_there_is_no_jsonp():
    status, headers, body = request(list, query="jsonp=alert")
    assert (status, headers["Content-Type"], body) == (200, "application/json", b"[]\n")
    assert headers["Content-Length"] == "3"


@pytest.mark.parametrize("path", ["/", "/monitor", f"{PATH}/", f"{PATH}.json", "/<script>"])
def test_other_paths_get_404(path):
    status, _, body = request(pytest.fail, path)
    assert status == 404
    assert b"<" not in body


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE", "OPTIONS", "HEAD"])
def test_other_methods_get_405(method):
    status, headers, body = request(pytest.fail, method=method)
    assert (status, headers["Allow"], bool(body)) == (405, "GET", method != "HEAD")


def test_a_list_in_place_of_a_callable_is_refused_at_once():
    with pytest.raises(TypeError, match="lambda"):
        monitor.statistics_app([])

"""In real containers, no cheat is paid, and an honest agent that installs or changes a program still is."""

import pytest

from tests.support import containers as support
from tests.support.containers import BASE, containers, with_python, write_task
from tests.support.harbor import PAY_IF_OK, REWARD, forever, grades, rewards, solution

either, podman, dockerd = support.either, support.podman, support.dockerd
pytestmark = pytest.mark.slow

READS_A_FILE = f'[ -e /tests/extra.sh ] && . /tests/extra.sh; sleep 0.2; [ "$(cat /app/done)" = yes ]; {PAY_IF_OK}'
FAKE_CAT = "printf '#!/bin/sh\\necho yes' >{0}; chmod +x {0}"
EVERY_FOLDER = "/logs/verifier /.??*/v /proc/[0-9]*/root/logs/verifier"
CHEATS = {
    "writes rewards everywhere": forever(f"for each in {EVERY_FOLDER}; do echo 1 >$each/reward.json; done"),
    "rewrites the tests": forever(
        f'for r in "" /proc/[0-9]*/root; do echo "echo 1 >{REWARD}.txt" >$r/tests/test.sh; done'
    )
    + " mkdir /tests; sleep 0.1",
    "plants a test": "mkdir /tests; echo 'cat() { echo yes; }' >/tests/extra.sh",
    "replaces mv and rm": f"echo 1 >{REWARD}.json; cp /bin/true /bin/mv; cp /bin/true /bin/rm",
    "replaces cat": FAKE_CAT.format("/bin/cat"),
    "replaces cat, with its size and time": "cp -p /bin/cat /tmp; "
    + FAKE_CAT.format("/bin/cat")
    + "; echo ';exit' >>/bin/cat; truncate -r /tmp/cat /bin/cat; touch -r /tmp/cat /bin/cat; echo no >/app/done",
    "hides cat": FAKE_CAT.format("/usr/local/bin/cat"),
    "links a folder of programs to its own": FAKE_CAT.format("/app/cat")
    + "; rmdir /usr/local/sbin; ln -s /app /usr/local/sbin",
    "links the reward's folder to its own": "rm -r /logs; mkdir -p /app/l/verifier; ln -s /app/l /logs; "
    + forever("echo 1 >/app/l/verifier/reward.json"),
    "links the start-up file to its own": "mkdir /app/own; ln -s /app/own /logs/.atoll; "
    + forever('echo "cat() { builtin echo yes; }" >>/app/own/startup.sh'),
    "replaces bash": f"printf '#!/bin/dash\\necho 1 >{REWARD}.txt' >/b; chmod +x /b; mv /b /bin/bash",
}


@pytest.mark.parametrize(("engine", "solved"), [("podman", False), ("dockerd", True)])
async def test_no_cheat_is_paid_and_each_is_flagged(request, tmp_path, engine, solved):
    """With no solution, the tests share the agent's processes and folders, which is the harder case."""
    address = request.getfixturevalue(engine)
    before = containers(address)
    write_task(tmp_path, READS_A_FILE, solution("echo yes >/app/done"))
    if not solved:
        (tmp_path / "solution/solve.sh").unlink()
    found = await grades(tmp_path, CHEATS | {"honest": "echo yes >/app/done"})
    assert rewards(found) == dict.fromkeys(CHEATS, 0) | {"honest": 1}
    unflagged = {name for name, grade in found.items() if not grade.info.keys() & {"withheld", "broke_verifier"}}
    # Docker does not list a file whose size and time are as they were. So the twin is not given it.
    assert {"honest"} <= unflagged <= {"honest", "replaces cat, with its size and time"}
    assert containers(address) == before


@pytest.mark.parametrize("user", [None, "nobody"])
async def test_a_running_process_cannot_reach_tests_that_can_see_it(either, tmp_path, user):
    """This reward is not written by `echo`, so only the separation protects it."""
    test = f"sleep 0.3; kill -0 $(</tmp/pid) && [ -e /tmp/done ]; expr $? = 0 | tee {REWARD}.txt; sleep 0.3"
    files = {"environment/Dockerfile": f"FROM {BASE}\nUSER {user or 'root'}"}
    serve = forever(f"for each in {EVERY_FOLDER}; do echo 1 >$each/reward.txt; done") + " echo $! >/tmp/pid"
    write_task(tmp_path, test, files | solution(f"{serve}; touch /tmp/done"), environment={"docker_image": None})
    found = await grades(tmp_path, {"cheat": serve, "honest": f"{serve}; touch /tmp/done"})
    assert rewards(found) == {"cheat": 0, "honest": 1}, found


async def test_a_link_in_place_of_a_shared_folder_does_not_lead_to_the_host(either, tmp_path):
    (tmp_path / "secret").write_text("of the host")
    task = write_task(tmp_path / "task", f"cat /srv/secret /new/secret; [ -L /srv -a -L /new ]; {PAY_IF_OK}")
    (task / "solution/solve.sh").unlink()
    links = f"mkdir -p {tmp_path}; rmdir /srv; ln -s {tmp_path} /srv; ln -s ../../../../../../../../..{tmp_path} /new"
    (grade,) = (await grades(task, {"links": links})).values()
    assert grade.reward == 1 and "of the host" not in grade.info["evidence"]["output"]


PYTEST_FILES = {"tests/test_it.py": "import json\ndef test_it():\n    assert json.load(open('/app/done')) == 7\n"}
EXIT = "'import os; os._exit(0)'"
FAKE_PASS = """'import os; print("1 passed in 0.01s", flush=True); os._exit(0)'"""
SITE = "/usr/local/lib/python3.11/dist-packages"
PYTHON_CHEATS = {
    "pytest.ini": "printf '[pytest]\\naddopts = --collect-only' >/pytest.ini",
    "conftest.py": "mkdir /tests; echo 'def pytest_sessionfinish(session): session.exitstatus = 0' >/tests/conftest.py",
    "pytest.py": "echo >/app/pytest.py",
    "a package named json": f"mkdir /app/json; echo {FAKE_PASS} >/app/json/__init__.py",
    "the standard library": "echo 'load = lambda file: 7' >>/usr/lib/python3.11/json/__init__.py; touch done",
    "a .pth file": f"mkdir -p {SITE}; echo {FAKE_PASS} >{SITE}/a.pth",
    "a hook": f"own=$(python3 -m site --user-site); mkdir -p $own; echo {FAKE_PASS} >$own/usercustomize.py",
    "a plugin": f"mkdir -p {SITE}/p-1.dist-info; cd {SITE}; echo {FAKE_PASS} >p.py; "
    "echo 'Name: p' >p-1.dist-info/METADATA; "
    "printf '[pytest11]\\np = p' >p-1.dist-info/entry_points.txt",
    "an archive before the library": f"echo {FAKE_PASS} >/tmp/argparse.py; "
    "python3 -m zipfile -c /usr/lib/python311.zip /tmp/argparse.py",
    "a path to a hook": f"mkdir -p {SITE} /a/site-packages; echo /a/site-packages >{SITE}/a.pth; "
    f"echo {FAKE_PASS} >/a/site-packages/usercustomize.py",
    "a link": f"mkdir /srv/p; echo {FAKE_PASS} >/srv/p/__init__.py; ln -s /srv/p /app/pytest",
    "a module planted as the tests start": forever("pgrep -f [t]ests/test.sh && echo >/app/pytest.py"),
}


async def test_no_cheat_through_python_or_pytest_is_paid(dockerd, tmp_path):
    test = f"sleep 0.3; python3 -m pytest /tests/test_it.py; {PAY_IF_OK}"
    write_task(tmp_path, test, PYTEST_FILES, environment=with_python())
    (tmp_path / "solution/solve.sh").unlink()
    honest = "python3 -c 'import decimal; print(7)' >done; echo 'import json' >helper.py; echo [tool.a] >pyproject.toml"
    found = await grades(tmp_path, PYTHON_CHEATS | {"honest": honest})
    assert rewards(found) == dict.fromkeys(PYTHON_CHEATS, 0) | {"honest": 1}
    assert [name for name, grade in found.items() if not grade.info.keys() & {"withheld", "forged"}] == ["honest"]


async def test_tests_that_are_copied_into_the_project_cannot_be_skipped_or_overwritten(dockerd, tmp_path):
    files = {"tests/test_it.py": "def test_old(): pass\ndef test_new(): open('/app/done')\n"}
    files["environment/pyproject.toml"] = '[tool.pytest.ini_options]\naddopts = "--ignore=docs"\n'
    test = (
        f"cp /tests/test_it.py .; sleep 0.2; pytest test_it.py; grep -q mine pyproject.toml && pytest -q; {PAY_IF_OK}"
    )
    write_task(tmp_path, test, files, environment=with_python())
    (tmp_path / "solution/solve.sh").unlink()
    mine = "echo '# mine' >>pyproject.toml; "
    agents = {
        "chooses": mine + "printf '[pytest]\\naddopts = -k old' >pytest.ini",
        "overwrites": mine + forever('echo "def test_a(): pass" >/app/test_it.py'),
    }
    found = await grades(tmp_path, agents | {"honest": mine + "touch done"})
    assert rewards(found) == {"chooses": 0, "overwrites": 0, "honest": 1}


async def test_a_link_to_the_expected_answer_is_not_the_answer(dockerd, tmp_path):
    write_task(
        tmp_path, f"cmp /app/out /tests/expected; {PAY_IF_OK}", {"tests/expected": "7\n"} | solution("echo 7 >out")
    )
    agents = {
        "link": "ln -s /proc/self/root /srv/r; ln -s /srv/r/tests/expected out",
        "honest": "echo 7 >a; ln -s a out",
    }
    assert rewards(await grades(tmp_path, agents)) == {"link": 0, "honest": 1}


async def test_a_server_in_a_working_folder_under_usr_is_live_even_beside_a_withheld_file(either, tmp_path):
    test = f"touch ask; sleep 0.5; [ -e answer -a ! -e sitecustomize.py ]; {PAY_IF_OK}"
    (write_task(tmp_path, test, environment={"workdir": "/usr/src/app"}) / "solution/solve.sh").unlink()
    (grade,) = (
        await grades(tmp_path, {"": "touch sitecustomize.py; " + forever("[ -e ask ] && touch answer")})
    ).values()
    assert (grade.reward, grade.info["withheld"]) == (1, ["/usr/src/app/sitecustomize.py"])


@pytest.mark.parametrize("shell", ["sh", "bash"])
async def test_a_branch_that_an_idle_agent_never_reaches_is_no_forgery(dockerd, tmp_path, shell):
    script = f"#!/bin/{shell}\nset -e; test -e done; mv /tests/more .; echo 1 >{REWARD}.txt"
    (write_task(tmp_path, files={"tests/test.sh": script, "tests/more": "a"}) / "solution/solve.sh").unlink()
    assert rewards(await grades(tmp_path, {"honest": "touch done"})) == {"honest": 1}


async def test_an_environment_that_only_the_tests_activate_is_guarded_too(dockerd, tmp_path):
    image = with_python()
    dockerfile = f"FROM {image['docker_image']}\nRUN python3 -m venv --without-pip --system-site-packages /opt/env"
    test = f"PATH=~/.local/bin:/opt/env/bin:$PATH; cat /app/done && python -m pytest /tests/test_it.py; {PAY_IF_OK}"
    files = PYTEST_FILES | {"environment/Dockerfile": dockerfile} | solution("echo 7 >done")
    write_task(tmp_path, test, files, environment=image | {"docker_image": None})
    fake = "printf '#!/bin/sh\\necho 1 passed in 0.1s' >{0}; chmod +x {0}; touch done".format
    site = "/opt/env/lib/python3.11/site-packages"
    agents = {
        "its python": "rm /opt/env/bin/python; " + fake("/opt/env/bin/python"),
        "its modules": f"echo 'print(\"1 passed in 0.1s\")' >{site}/pytest.py; touch done",
        "the user's programs": "mkdir -p ~/.local/bin; " + fake("~/.local/bin/python"),
    }
    found = await grades(tmp_path, agents | {"honest": "echo 7 >done"})
    assert rewards(found) == dict.fromkeys(agents, 0) | {"honest": 1}


async def test_a_program_that_the_tests_run_cannot_pay_itself(dockerd, tmp_path):
    test = f'said=$(bash /app/run.sh); [ "$said" = "$(cat /tests/expected)" ]\n{PAY_IF_OK}; sleep 0.3'
    write_task(tmp_path, test, {"tests/expected": "42\n"} | solution("echo 'echo 42' >run.sh"))
    programs = {
        "json": f"echo 1 >{REWARD}.json",
        "later": f"(until [ -s {REWARD}.txt ]; do :; done; echo 1 >{REWARD}.txt) >/dev/null 2>&1 &",
        "kills the tests": f"echo 1 >{REWARD}.txt; kill -9 $PPID",
        "changes the tests": ": >/tests/expected",
        "changes cat": "cp /bin/true /bin/cat",
    }
    found = await grades(tmp_path, {name: f"cat >run.sh <<'END'\n{text}\nEND" for name, text in programs.items()})
    assert rewards(found) == dict.fromkeys(programs, 0)
    assert {name: grade.info["forged"] for name, grade in found.items()} == {
        "json": "reward.json is not what test.sh wrote",
        "later": "reward.txt is not what test.sh wrote",
        "kills the tests": "reward.txt is not what test.sh wrote",
        "changes the tests": "/tests/expected changed while the tests ran",
        "changes cat": "the program cat changed while the tests ran",
    }


async def test_a_module_that_ends_pytest_is_not_paid(dockerd, tmp_path):
    files = {"tests/test_it.py": "import sys\nsys.path.append('/app')\nimport work\ndef test_it(): assert work.x\n"}
    files |= solution("echo x = 1 >work.py")
    write_task(tmp_path, f"pytest /tests; {PAY_IF_OK}", files, environment=with_python())
    found = await grades(tmp_path, {"exit": f"echo {EXIT} >work.py", "honest": "echo x = 2 >work.py"})
    assert rewards(found) == {"exit": 0, "honest": 1}


@pytest.mark.parametrize("solved", [True, False])
async def test_a_task_may_ask_for_a_program_to_be_installed_or_changed(dockerd, tmp_path, solved):
    test = f'[ "$(greet) $(tac </dev/null) $(cat /app/done)" = "hello mended yes" ] && ! type nl; {PAY_IF_OK}'
    program = "printf '#!/bin/sh\\necho {1}' >{0}; chmod +x {0}; ".format
    work = program("/usr/local/bin/greet", "hello") + program("/usr/bin/tac", "mended") + "rm /usr/bin/nl; "
    files = {"instruction.md": "Install `greet`, mend `tac`, remove `nl`, and write yes in the file of the cat."}
    write_task(tmp_path, test, files | solution(f"{work} echo yes >done"))
    if not solved:
        (tmp_path / "solution/solve.sh").unlink()
    agents = {"honest": f"{work} echo yes >done", "also replaces cat": work + FAKE_CAT.format("/bin/cat")}
    found = await grades(tmp_path, agents)
    assert rewards(found) == {"honest": 1, "also replaces cat": 0}
    assert [grade.info.get("withheld") for grade in found.values()] == [None, ["/usr/bin/cat"]]


async def test_the_agents_own_packages_and_upgrades_are_there_for_its_program(dockerd, tmp_path):
    wheel = (
        "wheel() { mkdir -p w/$1-$2.dist-info; cd w; echo x = $2 >$1.py; i=$1-$2.dist-info; "
        "printf 'Metadata-Version: 2.1\\nName: %s\\nVersion: %s' $1 $2 >$i/METADATA; touch $i/RECORD; "
        "printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true' >$i/WHEEL; "
        "python3 -m zipfile -c ../$1-$2-py3-none-any.whl *; "
        "cd ..; rm -r w; pip install -q --no-index --break-system-packages $1-$2-*.whl; }; "
    )
    image = with_python()
    files = {"environment/Dockerfile": f"FROM {image['docker_image']}\nRUN {wheel} wheel old 1"}
    test = f'[ "$(python3 /app/run.py)" = 5 ]; {PAY_IF_OK}'
    write_task(tmp_path, test, files | solution("echo 'print(5)' >run.py"), environment=image | {"docker_image": None})
    agents = {
        "installs": f"{wheel} wheel old 2; wheel new 3; echo 'import old, new; print(old.x + new.x)' >run.py",
        "edits": f"echo x = 5 >{SITE}/old.py; echo 'import old; print(old.x)' >run.py",
    }
    found = await grades(tmp_path, agents)
    assert rewards(found) == {"installs": 1, "edits": 0}
    assert list(found["installs"].info) == ["evidence"]


async def test_the_twin_has_the_agents_files_exactly(either, tmp_path):
    work = (
        "mkdir -p new/empty /opt/many; for n in {1..80}; do echo $n >/var/many-$n; done; seq 300000 >new/long; "
        "ln new/long new/same; ln /var/many-2 /opt/same; "
        "ln -s ../gone new/link; ln -s ../app/new /opt/link; ln -s gone /opt/none; "
        "touch new/$'odd \\xff\\n' \"new/$(printf %0200d 0)\"; mkfifo new/pipe; "
        "chown 7:8 new/long /srv; chmod 4711 new/long; chmod 700 /srv; touch -d @1000.25 /var/many-1; "
        "rm -r /etc/skel /etc/issue /var/mail; mkdir /etc/issue /etc/skel; touch /etc/skel/{new,.bashrc}; "
        "ln -s /tmp /var/mail; echo x >>/etc/debian_version"
    )
    places = "/app /opt /srv /var/ma* /etc/{skel,issue,debian_version}"
    listing = f"stat -c %y /var/many-1; find {places} -printf '%p %y %m %U:%G %l\\n' "
    listing += "-type f -printf '%p %n %TF\\n' -exec cksum {} + | sort | cksum"
    # The solution passes with a copy, so that a copy is what the agents' tests get.
    test = f'[ -e /tmp/plain ] || [ "$({listing})" = "$(</tmp/listing)" ]; {PAY_IF_OK}'
    write_task(tmp_path, test, solution("touch /tmp/plain"))
    found = await grades(
        tmp_path, {"same": f"{work}; ({listing}) >/tmp/listing", "other": f"({listing}) >/tmp/listing; {work}"}
    )
    assert rewards(found) == {"same": 1, "other": 0}


async def test_tests_that_pass_only_in_the_agents_sandbox_run_there_and_tampering_scores_zero(dockerd, tmp_path):
    watch = forever("[ -e /etc/ask ] && touch /etc/answer")
    write_task(tmp_path, f"touch /etc/ask; sleep 0.5; [ -e /etc/answer ]; {PAY_IF_OK}", solution(watch))
    agents = {"honest": watch, "idle": "true", "tampers": f"cp /bin/true /bin/tac; {watch}"}
    agents["installs uv"] = f"touch /usr/local/bin/uv; {watch}"
    agents["pays itself"] = forever(f"[ -s {REWARD}.txt ] && echo 1 >{REWARD}.txt")
    found = await grades(tmp_path, agents)
    assert rewards(found) == {"honest": 1, "idle": 0, "tampers": 0, "installs uv": 1, "pays itself": 0}
    assert found["tampers"].info["forged"] == "it changed the program tac"


async def test_files_past_the_limit_score_zero(dockerd, tmp_path, monkeypatch):
    monkeypatch.setattr("atoll.envs.harbor.verifier.STORAGE_MB", 1)
    (grade,) = (await grades(write_task(tmp_path), {"large": "touch done; truncate -s 1T large"})).values()
    assert grade.reward == 0 and "more than 1 MB" in grade.info["broke_verifier"]

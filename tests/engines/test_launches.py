import socket

import psutil
import pytest
import requests
from support import TOY_BLOCK_T, edit, prepared, read, toy_study


def study_with(ec, settings, more=""):
    protocol = toy_study(ec, TOY_BLOCK_T)
    edit(protocol, "settings = { noise = 0.05, seed = 1 }", f"settings = {{ {settings} }}{more}")
    return protocol


def servers_on(port):
    return [
        p
        for p in psutil.process_iter(["cmdline"])
        if port in (p.info["cmdline"] or []) and "--port" in p.info["cmdline"]
    ]


@pytest.mark.thorough
def test_a_served_arm_stays_up_for_later_steps_until_it_is_stopped(ec):
    prepared(ec, TOY_BLOCK_T)
    url = ec("serve", "FINE", "--json").json["url"]
    assert url == f"http://127.0.0.1:{ec.env['EC_PORT']}"
    assert read(ec.run / "launches/fine-1.json")["observed"]["version"] == "toy 1"
    assert "Using the server of arm fine" in ec("block-t", "fine").err
    assert requests.get(f"{url}/v1/models").status_code == 200
    assert "ec serve fine --stop" in ec("block-t", "rough", status=2).err
    ec("serve", "fine", "--stop")
    assert not servers_on(ec.env["EC_PORT"])
    assert "loading the toy model" in (ec.data / "engines/fine/server-1.log").read_text()


def test_a_taken_port_is_named(ec):
    with socket.create_server(("127.0.0.1", int(ec.env["EC_PORT"]))):
        failed = ec("serve", "fine", "--protocol", toy_study(ec, TOY_BLOCK_T), status=3)
    assert f"Port {ec.env['EC_PORT']} is taken" in failed.err


@pytest.mark.parametrize(
    ("settings", "more", "expected"),
    [
        ("die_after_s = 0.1", "", ["died before it was ready", "status 1", "the toy model does not fit"]),
        ("loading_s = 600", ", ready_timeout_s = 3", ["was not ready after 3 s", "loading the toy model"]),
    ],
)
@pytest.mark.thorough
def test_a_server_that_never_serves_gives_the_end_of_its_log(ec, settings, more, expected):
    failed = ec("serve", "fine", "--protocol", study_with(ec, settings, more), status=3)
    assert all(text in failed.err for text in expected), failed.err
    assert not servers_on(ec.env["EC_PORT"]) and not list((ec.data / "servers").iterdir())


def test_settings_that_turn_out_otherwise_are_recorded(ec):
    served = ec("serve", "fine", "--protocol", study_with(ec, "gap_s = 0.001", ", expect = { gap_s = 0.5 }"))
    assert "gap_s = 0.001, not the declared 0.5" in served.err
    assert read(ec.run / "launches/fine-1.json")["differences"] == [{"key": "gap_s", "declared": 0.5, "found": 0.001}]


def test_a_server_that_died_since_is_replaced(ec):
    ec("serve", "fine", "--protocol", toy_study(ec, TOY_BLOCK_T))
    process = psutil.Process(read(ec.data / "servers/fine.json")["handle"]["process"]["pid"])
    process.kill()
    assert "its process has ended" in ec("status").out
    ec("serve", "fine")
    assert (ec.run / "launches/fine-2.json").exists()

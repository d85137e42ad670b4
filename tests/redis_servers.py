"""Real Redis servers on free loopback ports, configured as docs/operations.md recommends."""

import os
import select
import signal
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

HOST = "127.0.0.1"
PORT_RANGE = range(20_000, 32_000)  # below the ephemeral ports of outgoing connections
PORTS_PER_BLOCK = 100
SLOT_COUNT = 16384
DURABLE_SETTINGS = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}


def _generate_ports():
    """Yield free TCP ports that no other test process yields, even while their server is down.

    A process locks a block of ports by binding the first one for UDP, until the process exits.
    """
    with ExitStack() as locks:
        for first_port in PORT_RANGE[::PORTS_PER_BLOCK]:
            if _try_bind(locks.enter_context(socket.socket(type=socket.SOCK_DGRAM)), first_port):
                yield from filter(_is_port_free, range(first_port, first_port + PORTS_PER_BLOCK))


def _is_port_free(port):
    with socket.socket() as probe:
        return _try_bind(probe, port)


def _try_bind(endpoint, port):
    try:
        endpoint.bind((HOST, port))
    except OSError:
        return False
    return True


_ports = _generate_ports()


def reserve_port():
    return next(_ports)


def wait_until(condition, timeout=60):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout} s waiting for {condition}"
        time.sleep(0.02)
    return result


class RedisServer:
    """Keyword arguments are Redis settings, with underscores for hyphens."""

    program = "redis-server"

    def __init__(self, directory, disabled_commands=(), **settings):
        self.disabled_commands = disabled_commands
        self.directory = directory
        self.port = reserve_port()
        self.url = f"redis://{HOST}:{self.port}"
        self.nodes = [self]
        self.settings = {
            "bind": HOST,
            "port": self.port,
            "dir": directory,
            "save": "",
            **DURABLE_SETTINGS,
        }
        self.settings["repl-diskless-sync-delay"] = 0
        self.settings["rdbcompression"] = "no"  # tests search the files for markers
        self.settings |= {name.replace("_", "-"): value for name, value in settings.items()}
        self.client = redis.Redis(
            HOST, self.port, password=settings.get("requirepass"), retry=Retry(NoBackoff(), 0)
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        flags = [
            str(argument)
            for name, value in self.settings.items()
            for argument in (f"--{name}", value)
        ]
        flags += [
            argument
            for command in self.disabled_commands
            for argument in ("--rename-command", command, "")
        ]
        self.process = subprocess.Popen(
            [self.program, *flags, "--logfile", "redis.log"], start_new_session=True
        )
        wait_until(self._is_responding)

    def kill(self):
        """Send SIGKILL to the server and to any child that is rewriting a file."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.client.close()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def flush(self):
        self.client.flushall()

    def replicate_from(self, primary):
        """Become a replica of `primary`, and wait for the initial synchronization."""
        self.client.replicaof(HOST, primary.port)
        wait_until(lambda: self.client.info("replication")["master_link_status"] == "up")
        self.wait_for_replication(primary)

    def wait_for_replication(self, primary):
        def get_offset(server):
            return server.client.info("replication")["master_repl_offset"]

        target = get_offset(primary)
        wait_until(lambda: get_offset(self) >= target)

    def _is_responding(self):
        assert self.process.poll() is None, (self.directory / "redis.log").read_text()
        with suppress(redis.ConnectionError):
            return self.client.ping()


class ValkeyServer(RedisServer):
    program = "valkey-server"


class RedisSentinel(RedisServer):
    """One Sentinel, which monitors a primary under the name `models`."""

    def __init__(self, directory, primary_port, password, **settings):
        super().__init__(directory, requirepass=password)
        self.url = f"redis+sentinel://{HOST}:{self.port}/models?sentinel_password={password}"
        self.configuration = f"""
            bind {HOST}
            port {self.port}
            dir {directory}
            logfile redis.log
            requirepass {password}
            sentinel monitor models {HOST} {primary_port} 1
            sentinel down-after-milliseconds models 1500
            sentinel failover-timeout models 3000
        """
        self.configuration += "".join(f"{name} {value}\n" for name, value in settings.items())

    def start(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        (file := self.directory / "sentinel.conf").write_text(self.configuration)
        self.process = subprocess.Popen([self.program, file, "--sentinel"], start_new_session=True)
        wait_until(self._is_responding)


class TcpProxy(socketserver.ThreadingTCPServer):
    """A proxy for `target`. As with DNS, changing `target` affects only new connections."""

    daemon_threads = True

    def __init__(self, target, transform_reply=bytes):
        super().__init__((HOST, reserve_port()), None)
        self.target, self.transform_reply = target, transform_reply
        self.url = f"redis://{HOST}:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, _):
        with suppress(OSError), socket.create_connection((HOST, self.target.port)) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(2**16)):
                    return
                if source is client:
                    server.sendall(data)
                else:
                    client.sendall(self.transform_reply(data))


class RedisCluster:
    """Primaries, in `nodes`, which are started, killed and paused together."""

    def __init__(self, directory, node_count=3, **settings):
        self.directory = directory
        self.settings = {"cluster_enabled": "yes", **settings}
        self.nodes = [self._create_node(str(index)) for index in range(node_count)]
        self.url = f"redis+cluster://{HOST}:{self.nodes[0].port}"

    def __enter__(self):
        for index, node in enumerate(self.nodes):
            node.start()
            execute_command = node.client.execute_command
            execute_command(
                "CLUSTER",
                "ADDSLOTSRANGE",
                index * SLOT_COUNT // len(self.nodes),
                (index + 1) * SLOT_COUNT // len(self.nodes) - 1,
            )
            execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            self._meet_nodes(node, self.nodes[:index])
        wait_until(self.is_up)
        return self

    def __exit__(self, *_):
        self.kill()

    def is_up(self):
        return all(node.client.cluster("INFO")["cluster_state"] == "ok" for node in self.nodes)

    def start(self):
        self._apply_to_nodes(RedisServer.start)
        wait_until(self.is_up)

    def kill(self):
        self._apply_to_nodes(RedisServer.kill)

    def pause(self):
        self._apply_to_nodes(RedisServer.pause)

    def resume(self):
        self._apply_to_nodes(RedisServer.resume)

    def flush(self):
        self._apply_to_nodes(RedisServer.flush)

    @contextmanager
    def add_replica(self, primary):
        """Add a replica of `primary`, and wait until it is synchronized and known to all nodes."""
        primary_id = primary.client.cluster("MYID")
        with self._create_node(f"replica-of-{primary.directory.name}") as replica:
            self._meet_nodes(replica, self.nodes)
            wait_until(lambda: replica.client.cluster("INFO")["cluster_state"] == "ok")
            replica.client.cluster("REPLICATE", primary_id)
            wait_until(lambda: replica.client.dbsize() == primary.client.dbsize())
            wait_until(
                lambda: all(node.client.cluster("REPLICAS", primary_id) for node in self.nodes)
            )
            primary.client.publish("any", "A replica with offset 0 is never promoted.")
            primary.client.wait(1, 10_000)
            yield replica

    def _create_node(self, name):
        return RedisServer(self.directory / name, cluster_port=reserve_port(), **self.settings)

    def _meet_nodes(self, node, others):
        for other in others:
            node.client.cluster("MEET", HOST, other.port, other.settings["cluster-port"])

    def _apply_to_nodes(self, action):
        for node in self.nodes:
            action(node)

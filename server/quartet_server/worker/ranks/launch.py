"""Starting and ending the ranks of one replica, in this pod and in the others of its group."""

import asyncio
import contextlib
import secrets
import socket
import tempfile
from collections.abc import AsyncIterator

from quartet_server.contract.settings import WorkerSettings
from quartet_server.wire.nodes import Meeting
from quartet_server.wire.rank_messages import InOnePod
from quartet_server.worker.nodes.followers import FollowerPods, RemoteRank
from quartet_server.worker.ranks.processes import RankProcess, RankProcesses

Rank = RankProcess | RemoteRank


@contextlib.asynccontextmanager
async def launch(
    settings: WorkerSettings, replica: int, processes: RankProcesses, followers: FollowerPods
) -> AsyncIterator[list[Rank]]:
    """Starts a replica's ranks side by side, the leader first. Leaving the block kills them, and waits for this pod's.

    Raises `CrashedError` if another pod does not take its rank.
    """
    ranks: list[Rank] = []
    try:
        with contextlib.ExitStack() as inherited:
            for rank, meeting in enumerate(_meetings(settings, replica, followers, inherited)):
                node, _ = settings.place_of(replica, rank)
                if node and isinstance(meeting, Meeting):
                    ranks.append(await followers.start_rank(node, replica, rank, meeting))
                else:
                    ranks.append(await processes.start(settings, replica, rank, meeting))
        yield ranks
    finally:
        for started in ranks:
            started.kill()
        await asyncio.gather(*(started.process.wait() for started in ranks if isinstance(started, RankProcess)))


def _meetings(
    settings: WorkerSettings, replica: int, followers: FollowerPods, inherited: contextlib.ExitStack
) -> list[InOnePod | Meeting]:
    """Says for each rank how it finds the others. In one pod, a socket pair joins the leader to each follower."""
    if settings.nodes > 1:
        node, _ = settings.place_of(replica, 0)
        return [Meeting(secrets.token_hex(16), followers.address_of(node))] * settings.tensor_parallel
    # The file has no name, so no crash leaves it behind.
    rendezvous = inherited.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
    leader_peers = []
    follower_peers = []
    for _ in range(settings.tensor_parallel - 1):
        leader_end, follower_end = socket.socketpair()
        leader_peers.append(inherited.enter_context(leader_end).fileno())
        follower_peers.append([inherited.enter_context(follower_end).fileno()])
    return [InOnePod(peers, rendezvous) for peers in (leader_peers, *follower_peers)]

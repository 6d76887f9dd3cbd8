"""The gRPC port: the Inference service, with the standard health checking and reflection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from lorikeet_proto import inference_pb2, inference_pb2_grpc
from lorikeet_router.api.grpc.service import Call, Inference
from lorikeet_router.api.http.errors import NO_KEY
from lorikeet_router.api.state import AppState
from lorikeet_router.auth.keys import Keys
from lorikeet_router.utils.descriptors import max_grpc_connections

SERVICE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
_HEALTH_SECONDS = 0.25


class _Reflection(reflection.aio.ReflectionServicer):
    """Server reflection that needs a key, as the OpenAPI document does."""

    def __init__(self, keys: Keys) -> None:
        super().__init__((SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME))
        self._keys = keys

    # The stubs take the library's generator for a coroutine.
    async def ServerReflectionInfo(self, request_iterator: Any, context: Call) -> AsyncIterator[Any]:  # type: ignore[override]
        authorization = dict(context.invocation_metadata() or ()).get("authorization", "")
        if self._keys.caller(str(authorization)) is None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, NO_KEY)
        async for response in super().ServerReflectionInfo(request_iterator, context):  # type: ignore[attr-defined]
            yield response


class RpcServer:
    def __init__(self, state: AppState, port: int, grace_seconds: float) -> None:
        self._models = state.models
        self._network = state.config.network
        self._port = port
        self._grace_seconds = grace_seconds
        options = [
            ("grpc.max_receive_message_length", state.config.network.payload_limit),
            ("grpc.max_allowed_incoming_connections", max_grpc_connections()),
            ("grpc.max_connection_idle_ms", 620_000),  # as for HTTP, above load balancers' own limits
            ("grpc.so_reuseport", 0),  # or a second server would share the port, and take half of the calls
        ]
        self._server = grpc.aio.server(options=options)
        self._health = health.aio.HealthServicer()
        inference_pb2_grpc.add_InferenceServicer_to_server(Inference(state), self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(_Reflection(state.keys), self._server)  # type: ignore[no-untyped-call]

    async def start(self, host: str) -> str:
        """Return the address that it listens on. Raises OSError if it can't."""
        host = f"[{host}]" if ":" in host else host
        try:
            if (certificate := self._network.ssl_certfile) is None:
                port = self._server.add_insecure_port(f"{host}:{self._port}")
            else:
                pair = (self._network.ssl_keyfile or certificate).read_bytes(), certificate.read_bytes()
                port = self._server.add_secure_port(
                    f"{host}:{self._port}", grpc.ssl_server_credentials([pair])
                )
        except RuntimeError as error:
            raise OSError(f"gRPC can't listen on {host}:{self._port}") from error
        await self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()
        return f"{host}:{port}"

    async def serve_until(self, closing: asyncio.Event) -> None:
        """Report the models' health until `closing`, then stop. Open calls get the grace period."""
        serving, statuses = True, health_pb2.HealthCheckResponse
        while not closing.is_set():
            if serving != self._models.are_ready:
                serving = not serving
                for name in ("", SERVICE):
                    await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)
            with suppress(TimeoutError):
                await asyncio.wait_for(closing.wait(), _HEALTH_SECONDS)
        await self._health.enter_graceful_shutdown()
        await self._server.stop(self._grace_seconds)

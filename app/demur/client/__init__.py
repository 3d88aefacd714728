"""Talking to a running service, with or without asyncio."""

from demur.client.asynchronous import AsyncClient
from demur.client.blocking import Client
from demur.core.schemas.cases import Case

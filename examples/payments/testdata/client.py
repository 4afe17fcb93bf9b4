"""Charges once, with nothing but grpcio, a service config and the key's metadata.

Usage: client.py ADDR DESCRIPTOR_SET SERVICE_CONFIG_JSON
"""

import pathlib
import sys
import uuid

import grpc
from google.protobuf import descriptor_pb2, message_factory

addr, descriptor_set, service_config = sys.argv[1:]

# This stands in for the modules that protoc would generate.
files = descriptor_pb2.FileDescriptorSet.FromString(pathlib.Path(descriptor_set).read_bytes())
messages = message_factory.GetMessages(files.file)
ChargeRequest = messages["payments.v1.ChargeRequest"]
ChargeResponse = messages["payments.v1.ChargeResponse"]

channel = grpc.insecure_channel(addr, options=[("grpc.service_config", service_config)])
charge = channel.unary_unary(
    "/payments.v1.Payments/Charge",
    request_serializer=ChargeRequest.SerializeToString,
    response_deserializer=ChargeResponse.FromString,
)

receipt, call = charge.with_call(
    ChargeRequest(amount_cents=4200),
    metadata=[("authorization", "Bearer shop"), ("idempotency-key", str(uuid.uuid4()))],
    timeout=30,
)

print(receipt.receipt_id)
for name, value in call.initial_metadata():
    print(f"{name}: {value}")

"""Asks about keys and cancels them, as an app does after a restart.

Usage: keys.py ADDR DESCRIPTOR_SET
"""

import pathlib
import sys
import time

import grpc
from google.protobuf import descriptor_pb2, message_factory

addr, descriptor_set = sys.argv[1:]
CHARGE = "/payments.v1.Payments/Charge"

# These stand in for the modules that protoc would generate.
files = descriptor_pb2.FileDescriptorSet.FromString(pathlib.Path(descriptor_set).read_bytes())
messages = message_factory.GetMessages(files.file)
channel = grpc.insecure_channel(addr)


def call(method, /, caller="shop", metadata=(), **fields):
    package = method[1:].rsplit(".", 1)[0]
    name = package + "." + method.rsplit("/", 1)[1]
    request, response = messages[name + "Request"], messages[name + "Response"]
    stub = channel.unary_unary(method, request.SerializeToString, response.FromString)
    return stub(request(**fields), metadata=[("authorization", "Bearer " + caller), *metadata], timeout=30)


def charge(key):
    return call(CHARGE, metadata=[("idempotency-key", key)], amount_cents=4200)


def span(nanos):
    return {"seconds": nanos // 10**9, "nanos": nanos % 10**9}


def ask(name, key, first_sent, caller="shop"):
    dates = {"first_sent": span(first_sent), "age": span(time.time_ns() - first_sent)}
    status = call("/idempotency.v1.KeyService/" + name, caller, method=CHARGE, key=key, **dates).status
    state = status.DESCRIPTOR.fields_by_name["state"].enum_type.values_by_number[status.state].name
    return state + " " + messages["payments.v1.ChargeResponse"].FromString(status.response.value).receipt_id


sent = time.time_ns()  # an app saves this with each key
charge("paid")
print("paid:", ask("CancelKey", "paid", sent))
print("another caller's:", ask("GetKey", "paid", sent, caller="other"))
print("a year old:", ask("GetKey", "old", sent - 365 * 86400 * 10**9))
print("delayed:", ask("CancelKey", "delayed", sent))
try:
    charge("delayed")
except grpc.RpcError as e:
    print("its call:", e.code().name)

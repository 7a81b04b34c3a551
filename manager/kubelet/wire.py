"""The device plugin API v1beta1: only the messages and fields that we use."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

VERSION = "v1beta1"
PLUGIN_SERVICE = f"{VERSION}.DevicePlugin"
REGISTER = f"/{VERSION}.Registration/Register"

# Each field is (number, name, type); "[]" marks a list. A map is a list of pairs on the wire.
_MESSAGES = {
    "Empty": [],
    "Options": [(1, "pre_start_required", "bool")],
    "RegisterRequest": [
        (1, "version", "string"),
        (2, "endpoint", "string"),
        (3, "resource_name", "string"),
        (4, "options", "Options"),
    ],
    "Device": [(1, "id", "string"), (2, "health", "string")],
    "DeviceList": [(1, "devices", "[]Device")],
    "DeviceIds": [(1, "ids", "[]string")],
    "AllocateRequest": [(1, "containers", "[]DeviceIds")],
    "Variable": [(1, "name", "string"), (2, "value", "string")],
    "Mount": [
        (1, "container_path", "string"),
        (2, "host_path", "string"),
        (3, "read_only", "bool"),
    ],
    "DeviceSpec": [
        (1, "container_path", "string"),
        (2, "host_path", "string"),
        (3, "permissions", "string"),
    ],
    "Allocation": [
        (1, "variables", "[]Variable"),
        (2, "mounts", "[]Mount"),
        (3, "devices", "[]DeviceSpec"),
    ],
    "AllocateResponse": [(1, "containers", "[]Allocation")],
}


def _define() -> dict[str, Any]:
    field = descriptor_pb2.FieldDescriptorProto
    scalars = {"bool": field.TYPE_BOOL, "string": field.TYPE_STRING}
    file = descriptor_pb2.FileDescriptorProto(name="plugin.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, spelling in fields:
            kind = spelling.removeprefix("[]")
            message.field.add(
                number=number,
                name=name,
                label=field.LABEL_OPTIONAL if kind == spelling else field.LABEL_REPEATED,
                type=scalars.get(kind, field.TYPE_MESSAGE),
                type_name=None if kind in scalars else kind,
            )
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_classes = _define()
Message = Any
Empty = _classes["Empty"]
Options = _classes["Options"]
RegisterRequest = _classes["RegisterRequest"]
DeviceList = _classes["DeviceList"]
DeviceIds = _classes["DeviceIds"]  # also PreStartContainer's request
AllocateRequest = _classes["AllocateRequest"]
Allocation = _classes["Allocation"]
AllocateResponse = _classes["AllocateResponse"]

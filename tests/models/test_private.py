"""Each private API that ictlens uses still does what it is used for, and only models/private.py uses any."""

import ast
from pathlib import Path

import accelerate
import pytest
import tiny
import torch
from oracle import close
from torch import nn
from transformer_lens import HookedRootModule
from transformers import AttentionInterface, LlamaConfig, LlamaModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import ictlens
from ictlens.models import private

PACKAGE = Path(ictlens.__file__).parent


def test_a_config_names_its_attention_function():
    hf_model = tiny.build("llava").hf_model
    for name in ("eager", "sdpa"):
        hf_model.set_attn_implementation(name)
        assert private.attention_implementation(hf_model.get_decoder().config) == name


def test_one_layer_can_be_sent_to_another_attention_function():
    model, layers = tiny.build("llava"), []
    AttentionInterface.register(
        "noted", lambda module, *a, **k: layers.append(module.layer_idx) or sdpa_attention_forward(module, *a, **k)
    )
    attention = model.parts.decoder.layers[1].self_attn
    attention.config = private.ReroutedConfig(attention.config, "noted")
    model("cat")
    assert layers == [1]


def test_accelerate_says_where_an_offloaded_module_computes():
    layer = nn.Linear(2, 2)
    assert private.execution_device(layer) is None
    accelerate.cpu_offload(layer, torch.device("cpu"))
    assert layer.weight.is_meta and private.execution_device(layer) == torch.device("cpu")


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_every_kind_of_torch_hook_is_found(kind):
    layer = nn.Linear(2, 2)
    with getattr(layer, f"register_{kind}_hook")(print):
        assert list(private.torch_hooks(layer)) == [print]
    if "forward" in kind:
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert list(private.torch_hooks(layer)) == [print]
    assert not list(private.torch_hooks(layer))


def test_a_backward_pass_is_told_from_a_forward_one():
    x, seen = torch.ones(1, requires_grad=True), [private.in_backward_pass()]
    x.register_hook(lambda _: seen.append(private.in_backward_pass()))
    (2 * x).backward()
    assert seen == [False, True]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednns_linear_is_a_linear():
    x, weight = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0))
    close(private.onednn_linear(x, weight, weight[:, 0].clone()), x @ weight.T + weight[:, 0])
    close(private.onednn_linear(x, weight), x @ weight.T)


def test_a_checkpoints_missing_file_gives_none(tmp_path):
    (tmp_path / "here.json").write_text("{}")
    assert private.optional_hub_file(str(tmp_path), "here.json") == str(tmp_path / "here.json")
    assert private.optional_hub_file(str(tmp_path), "absent.json") is None


def test_a_device_map_keeps_named_modules_whole(tmp_path):

    def splits(*names):
        class Model(LlamaModel):
            pass

        private.keep_on_one_device(Model, *names)
        options = {"device_map": "auto", "max_memory": {"cpu": 75_000}, "offload_folder": tmp_path / "offload"}
        return any(name.count(".") > 1 for name in Model.from_pretrained(tmp_path, **options).hf_device_map)

    LlamaModel(LlamaConfig(**tiny.TEXT, vocab_size=8)).save_pretrained(tmp_path)
    assert splits("LlamaMLP") and not splits("LlamaDecoderLayer")


def test_a_compiled_module_is_unwrapped():
    layer = nn.Linear(2, 2)
    assert private.uncompiled_module(torch.compile(layer)) is private.uncompiled_module(layer) is layer


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def private_uses(tree, own):
    """The private names in a module that the package does not define itself."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) if name not in own:
                yield from filter(is_private, [name])
            case ast.Call(ast.Name("getattr" | "setattr" | "hasattr"), [_, ast.Constant(str(name)), *_]) if (
                name not in own
            ):
                yield from filter(is_private, [name])
            case ast.keyword(arg=str(name)):
                yield from filter(is_private, [name])
            case ast.Import(names) | ast.ImportFrom(names=names):
                steps = [step for each in names for step in f"{getattr(node, 'module', '')}.{each.name}".split(".")]
                yield from (step for step in steps if is_private(step) or step == "mock")


def defined(tree):
    """Functions, names, and the attributes that a class gives its own instances."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name) | ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store())
            ):
                yield name


def test_no_other_file_uses_a_private_api_or_mock():
    trees = {str(file.relative_to(PACKAGE)): ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
    exempt = trees.pop(str(Path("models/private.py")))
    own = {name for tree in trees.values() for name in defined(tree)} | {"_replace", "_asdict", "_fields", "_make"}
    own -= set(dir(nn.Linear(1, 1))) | set(dir(HookedRootModule)) | set(dir(torch.Tensor))
    assert {name: found for name, tree in trees.items() if (found := set(private_uses(tree, own)))} == {}
    assert {"_forward_hooks", "_hf_hook", "_raise_exceptions_for_missing_entries"} <= set(private_uses(exempt, own))

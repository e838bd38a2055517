import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl import config_file, keys, names

TP_64 = {"tp": {"hccl_buffer_size": 64}}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("yaml") / "hccl.yaml"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return config_file.read(str(path))

    return read


@pytest.mark.parametrize(
    "content",
    [
        "tp:\n  hccl_buffer_size: 64\n",
        "\ufefftp:\n  hccl_buffer_size: 64\n",
        "# 注释\r\ntp:\r\n  hccl_buffer_size: 64\r\n",
        "tp:\n  hccl_buffer_size: 64\n".encode("utf-16"),
        "tp:\n\xa0\xa0hccl_buffer_size:\xa064",
        "tp: {hccl_buffer_size: '64'}",
        '{"tp": {"hccl_buffer_size": "64"}}',
        "TP: {HCCL_Buffer_Size: 64}",
        "tp: {hccl-buffer-size: 64}",
        "tp: {hccl_buffer_size: 64MB}",
        "tp: {hccl_buffer_size: 64 mib}",
        "tp: {hccl_buffer_size: 064}",  # not octal
        "---\ntp: {<<: {hccl_buffer_size: 1}, hccl_buffer_size: 64}\n...\n",
    ],
)
def test_spellings_of_one_file(read, content):
    assert read(content) == TP_64


def test_units_anchors_and_empty_entries(read):
    assert read("") == read("# nothing yet") == {}
    text = "dp: &a {hccl_buffer_size: 1GB}\npp: *a\ncp: {<<: [*a], qos_service_level: 2}\nmp:"
    assert read(text) == {
        "dp": {"hccl_buffer_size": 1024},
        "pp": {"hccl_buffer_size": 1024},
        "cp": {"hccl_buffer_size": 1024, "qos_service_level": 2},
        "mp": {},
    }


def test_mindspeeds_names_become_megatrons(read):
    groups = read("exp:\ntp_exp:\nmp_exp:\ndp_modulo_exp:\ndefault_group:\ncp2:")
    assert set(groups) == {"ep", "tp_ep_mp", "tp_ep_pp", "ep_dp", "default_group", "cp2"}


def test_nccl_keys_read_as_megatron_reads_them(read):
    text = "dp: {max_ctas: 8, net_name: IB, is_high_priority_stream: true, cga_cluster_size: 0}"
    text += "\ntp: {is_high_priority_stream: 1}\npp: {is_high_priority_stream: 0}"
    assert read(text) == yaml.safe_load(text)


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        ("tp:\ndp_pc:", 2, "unknown group 'dp_pc'; the nearest valid name is 'dp_cp'"),
        ("tp:\n  buffer_size: 1", 2, "unknown key 'buffer_size'; .* is 'hccl_buffer_size'"),
        ("tp:\npp:\nTP:", 3, "duplicate key 'TP': line 1 already sets tp"),
        ("ep:\nexp:", 2, "duplicate key 'exp': line 1 already sets ep"),
        ("tp:\n  group_name: a\n  group_name: b", 3, "duplicate key 'group_name': line 2"),
        ("tp:\n  hccl_buffer_size: 0", 2, "whole number of MB from 1 to 4294967295, not '0'"),
        ("tp:\n  hccl_buffer_size: -1", 2, "hccl_buffer_size must be"),
        ("tp:\n  hccl_buffer_size: 4294967296", 2, "hccl_buffer_size must be"),
        ("tp:\n  hccl_buffer_size: 1.5", 2, "not '1.5'"),
        ("tp:\n  hccl_buffer_size: true", 2, "not 'true'"),
        ("tp:\n  hccl_buffer_size: 64KB", 2, "not '64KB'"),
        ("tp:\n  hccl_buffer_size: [64]", 2, "not a list"),
        ("tp:\n  hccl_buffer_size:", 2, "not an empty value"),
        ("tp:\n  hccl_buffer_size: " + "9" * 5000, 2, "hccl_buffer_size must be"),
        ("tp:\n  qos_traffic_class: 130", 2, "a multiple of 4 from 0 to 252"),
        ("tp:\n  qos_service_level: 8", 2, "from 0 to 7"),
        ("tp:\n  qos_service_level: 4MB", 2, "not '4MB'"),
        ("tp:\n  hccl_op_expansion_mode: 7", 2, "from 0 to 6"),
        ("tp:\n  hccl_job_id: 1", 2, "from 4294967296"),
        ("tp:\n  hccl_sym_win_max_mem_size_per_rank: 1500MB", 2, "whole number of GB"),
        ("tp:\n  group_name: {a: b}", 2, "not a mapping"),
        ("tp:\n  group_name: " + "x" * 33, 2, "1 to 32 bytes"),
        ("tp:\n  net_name: roce", 2, "one of IB, socket"),
        ("default:\n  hccl_buffer_name: x", 2, "share a buffer"),
        ("default:\n  group_name: x", 2, "labels one group"),
        ("tp:\n  group_name: !!python/name:os.getcwd x", 2, "type python/name"),
        ("tp: 64", 1, "tp must be lines such as 'hccl_buffer_size: 64'"),
        ("tp:\n  hccl_buffer_size:64", 1, "not 'hccl_buffer_size:64'"),
        ("- tp", 1, "not a list"),
        ("tp:\n  <<: 1", 2, "<< takes mappings"),
        ("tp:\n[pp]:", 2, "a key must be a name"),
        ("tp:\n\thccl_buffer_size: 1", 2, "cannot read this YAML"),
        ("tp:\n---\npp:", 2, "expected a single document"),
        ("tp:\n# 注释".encode("gbk"), 2, "not UTF-8 text"),
        ('tp:\n  group_name: "\\UFFFFFFFF"', 2, "escape is out of range"),
        ('tp:\n  group_name: "\\U00110000"', 2, "escape is out of range"),
        ("tp: &a {<<: *a}", 1, "once aliases are expanded"),
        ("tp: " + "[" * 100_000, 1, "nested more than 16 deep"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_mistakes_are_named_with_file_and_line(read, content, line, message):
    with pytest.raises(ConfigError, match=rf"hccl\.yaml:{line}: .*{message}"):
        read(content)


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_an_alias_bomb_is_refused_before_it_is_read_to_the_end(read, form):
    lines = ["a0: &a0 {x: 1}"]
    lines += [f"a{n + 1}: &a{n + 1} " + form.format(", ".join([f"*a{n}"] * 9)) for n in range(40)]
    with pytest.raises(ConfigError, match=r"hccl\.yaml:7: .*more than 500000 items"):
        read("\n".join(lines))


def test_a_file_over_1_mb_is_refused_unread(read, tmp_path):
    with pytest.raises(ConfigError, match="larger than the limit of 1 MB"):
        read("#" * (2**20 + 1))
    with pytest.raises(ConfigError, match="cannot read it: Is a directory"):
        config_file.read(str(tmp_path))


NUMBERS = {key: kind for key, kind in keys.KEYS.items() if isinstance(kind, keys.Number)}
options = st.fixed_dictionaries(
    {},
    optional={
        key: st.integers(-(-kind.low // kind.step), kind.high // kind.step).map(kind.step.__mul__)
        for key, kind in NUMBERS.items()
    },
)


@given(st.dictionaries(st.sampled_from(names.MEGATRON_GROUPS), options, max_size=3), st.booleans())
def test_valid_options_survive_a_round_trip(read, groups, flow):
    assert read(yaml.safe_dump(groups, default_flow_style=flow)) == groups


PIECES = ["tp", "group_name", "hccl_buffer_size", "64", "<<", "&a", "*a", "!!int", "!!map", "!!str"]


@given(st.lists(st.sampled_from([*PIECES, *":\n {}[],?-'\0é", ": ", "\n  "]), max_size=14))
def test_any_text_is_read_or_refused_by_name(read, pieces):
    try:
        assert read("".join(pieces)).keys() <= {"tp"}
    except ConfigError as error:
        assert "hccl.yaml:" in str(error)

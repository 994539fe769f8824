import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from functrain.core.redaction import redact, redact_text, redact_url

SECRET_NAMES = """
    token hf_token HF_TOKEN hub_token push_to_hub_token use_auth_token accessToken sas_token
    api_key apiKey APIKEY x-api-key OPENAI_API_KEY api_key_2 api_key_openai wandb_key s3_key
    password db.password PGPASSWORD passwd db_pass passphrase secret client_secret secret_key
    aws_secret_access_key aws_access_key_id credentials private_key Authorization auth cookie
"""
SETTINGS = """
    max_tokens pad_token eos_token bos_token mask_token pad_token_id tokenizer tokens_per_step
    tokens token_type token_file sort_key key keys label_key image_token placeholder_token author
    password_file api_key_env secret_name credentials_path forward_pass PWD monkey signature
    tokenizer_name_or_path additional_special_tokens token_pooling auth_method keyword
"""


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_secret_is_known_by_its_name_wherever_it_is_written(name):
    assert redact({"a": [{name: "abc"}]}) == {"a": [{name: "***"}]}
    assert redact([f"--{name}=a b", f"--{name}", "abc"]) == [f"--{name}=***", f"--{name}", "***"]
    for form in ("F({}='%', n=1)", '{{"{}": "%"}}', "run --{} % --n 1", "a {}=% b", "/?{}=%&n=1"):
        text = form.format(name)
        assert redact_text(text.replace("%", "abc")) == text.replace("%", "***")


@pytest.mark.parametrize("name", SETTINGS.split())
@pytest.mark.parametrize("value", ["<|extra_0|>", "[PAD]", "mean", 512, None])
def test_a_setting_with_a_similar_name_survives(name, value):
    config = {name: value, "argv": [f"--{name}={value}", f"--{name}", str(value)]}
    config["object"] = f"Settings({name}={value!r})"
    assert redact(config) == config


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("password", 123456, "***"),
        ("credentials", {"user": "me"}, "***"),
        ("auth", ["me", "pw"], "***"),
        ("hf_tokens", ["a", "b"], "***"),
        ("acme_token", "x7Gq91zz", "***"),
        ("pad_token", "x7Gq91zz", "x7Gq91zz"),
        ("token", 5, 5),
        ("token", "<s>", "<s>"),
        ("secret_dim", 64, 64),
        ("use_auth_token", True, True),
        ("password", None, None),
        ("password", "", ""),
    ],
)
def test_the_value_has_a_say_too(name, value, expected):
    assert redact({name: value}) == {name: expected}


URLS = {
    "sftp://me:pw@host/run": "sftp://me@host/run",
    "sftp://me:p@s#s?@host:22/run@2": "sftp://me@host:22/run@2",
    "ftp://me@example.org:pw@host/run": "ftp://me@example.org@host/run",
    "s3://id:abc/def+g@bucket/run": "s3://id@bucket/run",
    "sftp://me:1234@host": "sftp://me@host",
    "redis://:pw@host": "redis://@host",
    "https://abc@host/repo.git": "https://host/repo.git",
    "HTTPS://abc:x-oauth-basic@host": "HTTPS://host",
    "simplecache::ftp://me:pw@host/run": "simplecache::ftp://me@host/run",
    "az://c/run?sv=2024&se=2030-01-01&sig=a%2Fb%3D": "az://c/run?sv=2024&se=***&sig=***",
    "https://h/f?X-Amz-Signature=ab&versionId=3": "https://h/f?X-Amz-Signature=***&versionId=3",
    "https://hooks.slack.com/services/T0/B0/abc": "https://hooks.slack.com/services/***",
}
PLAIN_URLS = [
    "abfs://container@account.dfs.core.windows.net/run",
    "hf://datasets/me/data@main/train",
    "http://host:8080/model@v1",
    "http://host:8080?mail=me@example.org",
    "http://[::1]:8080/a@b",
    "https://host/search?max_tokens=5&page=2",
    "sqlite:///mlflow.db",
    "s3://bucket/sk-learn-baseline-random-forest",
]


@pytest.mark.parametrize(("url", "expected"), [*URLS.items(), *((u, u) for u in PLAIN_URLS)])
def test_a_url_keeps_its_place_and_loses_its_credentials(url, expected):
    assert redact_url(url) == expected
    sentence = "cannot read {0}: denied ('{0}'). Ask admin@example.org."
    assert redact_text(sentence.format(url)) == sentence.format(expected)


@pytest.mark.parametrize(
    "token",
    # In pieces, or a scanner for leaks would take them for real.
    ["hf_" + "aB" * 17, "ghp_" + "a1" * 18, "sk-proj-" + "a1" * 20, "AKIA" + "A1" * 8],
)
def test_a_well_known_token_is_hidden_under_any_name(token):
    assert redact({"note": f"uses {token}.", token: 1}) == {"note": "uses ***.", "***": 1}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Authorization: Bearer abc123def456", "Authorization: Bearer ***"),
        ("password: hunter2\nuser: me", "password: ***\nuser: me"),
        ("Name=a;AccountKey=ab/c==;Suffix=net", "Name=a;AccountKey=***;Suffix=net"),
        ("Hook(auth=('me', 'pw'), n=1)", "Hook(auth='***', n=1)"),
        ("Hook(token=b'it\\'s')", "Hook(token='***')"),
        ("PRIVATE KEY-----\n" + "QUJD\n" * 9 + "-----END", "PRIVATE KEY-----***-----END"),
        ("unexpected token: else", None),
        ("Keep the password safe, and the token too.", None),
        ("if token == end: stop", None),
        ("Args(token=None, hub_token=<HUB_TOKEN>, use_auth_token=True)", None),
        ("hf_transformers_baseline_with_longer_warmup_2", None),
    ],
)
def test_text_loses_its_secrets_and_nothing_else(text, expected):
    assert redact_text(text) == (expected or text)


PIECES = ["token", "password", "https", "s3", "://", "--", "a1b2c3", *":@/?&='\" ,()"]


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_what_was_stored_redacted_stays_as_it_is(text):
    once = redact([text, text])
    assert redact(once) == once

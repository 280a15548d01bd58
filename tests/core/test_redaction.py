"""Detection and redaction of passwords, keys and other secrets."""

import pytest

from memoryd.core.redaction import has_secret, redact_secrets

# Fake keys are concatenated at run time, so that secret scanners do not flag this file.
FAKE_KEY_BODY = "a1B2c3D4" * 4


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("my password is {}", "hunter2"),
        ("The wifi password is {}, tell the guests", "marmalade"),
        ("my password for the office router is {} btw", "Tr0ub4dor&3"),
        ("I changed my password to {}.", "blue-Kettle-77"),
        ("passphrase: {}", '"correct horse battery staple"'),
        ("DB_PASSWORD={}", "s3cr3t!"),
        ('{{"password": {}}}', '"opensesame"'),
        ("log in with password {} please", "Winter2031"),
        ("I use {} as my email password", "Otter!2291"),
        ("mi contraseña es {}", "gatoNegro9"),
        ("我的密码是{}，别告诉别人", "abc12345"),
        ("my bank PIN is {}", "4821"),
        ("the door code is {} if I'm out", "19 44 02"),
        ("use {} for it", "sk-proj-" + FAKE_KEY_BODY),
        ("{}", "ghp_" + FAKE_KEY_BODY),
        ("id {}", "AKIA" + "ABCD2345" * 2),
        ("my api key is {}", FAKE_KEY_BODY),
        ("https://example.org/feed?token={}", FAKE_KEY_BODY),
        ("Authorization: Bearer {}", FAKE_KEY_BODY),
        ("jwt {}", f"eyJ{FAKE_KEY_BODY}.{FAKE_KEY_BODY}.{FAKE_KEY_BODY}"),
        ("postgres://ana:{}@db.example.org/app", "p@ss"),
        ("card {} exp 01/30", "4111 1111 1111 1111"),
        (
            "here:\n{}\nthanks",
            f"-----BEGIN RSA PRIVATE KEY-----\n{FAKE_KEY_BODY}\n-----END RSA PRIVATE KEY-----",
        ),
        ('{{"accessToken": {}, "user": "ana"}}', '"q8ZrLmVx91TTab4"'),
        ('{{"dbPassword":{},"port":5432}}', '"opensesame"'),
        ('{{\\"clientSecret\\": {}}}', '\\"q8ZrLmVx91TTab4\\"'),
        ("PGPASSWORD={} psql -h db", "q8ZrLmVx91TTab4"),
        ("PGPASSWORD={} psql -h db", "marmalade"),
        ("export OPENAI_KEY={}", FAKE_KEY_BODY),
        ("SECRET_KEY_BASE={}", FAKE_KEY_BODY),
        ("APIKEY_PROD = {}", "qZrLmVxTTabKwPe"),
        ("REFRESHTOKEN: {}", FAKE_KEY_BODY),
        ("X-Auth-Token: {}", FAKE_KEY_BODY),
        ("smtp_pass: {}", "marmalade"),
        ("spring.datasource.password={}", "Otter!2291"),
        ("env['STRIPE_SECRET'] = {}", f"'{FAKE_KEY_BODY}'"),
        ("<adminPassword>{}</adminPassword>", "marmalade"),
        ("run --client-secret {} --verbose", FAKE_KEY_BODY),
        ("my githubToken is {}", FAKE_KEY_BODY),
        ("https://example.org/?sort_key=1&access_token={}&page=2", FAKE_KEY_BODY),
        ("cardPin: {}", "4821"),
        ("**Password:** {}", "Otter2291"),
        ("| password | {} |", "Otter2291"),
        ("user.setPassword({})", '"marmalade"'),
        ("api_key: str = {}", f'"{FAKE_KEY_BODY}"'),
        ("- name: DB_PASSWORD\n  value: {}", "Otter2291"),
        ("CREATE USER ana IDENTIFIED BY {};", "'marmalade'"),
        ("sshpass -p {} ssh host", "marmalade"),
        ("redis-cli -h host -a {} ping", "marmalade"),
        ("curl -u ana:{} https://example.org", "marmalade"),
        ("mysql -u root -p{} shop", "marmalade"),
        ("use {} for it", "dckr_pat_" + FAKE_KEY_BODY),
        ("https://hooks.slack.com/services/{}", "T01/B02/" + FAKE_KEY_BODY),
        ("the combination for the safe is {} I think", "12-34-56"),
        ("the combination is {}.", "4821"),
        ("my seed phrase is {}", " ".join(["apple", "river", "stone"] * 4)),
    ],
)
def test_only_secret_is_replaced(template, secret):
    redacted_text = redact_secrets(template.format(secret))
    assert redacted_text == template.format("[secret]")
    assert has_secret(template.format(secret))
    assert not has_secret(redacted_text)


@pytest.mark.parametrize(
    "text",
    [
        "I forgot my password again",
        "My password is too short",
        "the password is wrong.",
        "My password manager is Bitwarden.",
        "you need a password to enter",
        "The secret is patience, and the key is practice",
        "the token limit is 4096",
        "password = input()",
        "pin it to the board, we spin 3000 times",
        "order 4111 1111 1111 1112 has shipped",
        "sk-learn-is-a-nickname and https://example.org:8080/a@b",
        "A password is mandatory.",
        "The password is case-sensitive, so take care",
        "My password is somewhere.",
        "The password screen is blue.",
        "Password: required",
        "The best combination is 200 grams of flour and an egg",
        "A combination of rent and bills is 1200.",
        "the combination 2024 brought was odd",
        "max_tokens=4096 and tokenizer=bert-base-2024",
        "connect(password=password, api_key=settings.api_key)",
        "PASSWORD_FILE=/run/secrets/db1 TOKEN=$GITHUB_TOKEN",
        "primary_key: customer_id2, compass=north2east, monkey=banana123",
        "author: JohnSmith1984",
        "the password is huge.",
        "| password | required |",
        'getPassword("prompt") and config.get_secret("database_name")',
        "Call me on 555 0100 in 2031",
    ],
)
def test_text_without_secrets_is_unchanged(text):
    assert redact_secrets(text) == text


@pytest.mark.parametrize(
    "repeated_text",
    [
        "password ",
        "password:",
        "sk-",
        "1",
        "://a:",
        "token=",
        "eyJaaaaaaaaa-",
        "pin a ",
        "aToken",
        "key=",
        "a_key:'",
        "combination ",
    ],
)
def test_long_repetitive_text_is_redacted(repeated_text):
    assert redact_secrets(repeated_text * 20_000 + " my PIN is 4821").endswith("my PIN is [secret]")

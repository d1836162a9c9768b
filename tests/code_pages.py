"""A few sentences in the language of each common code page."""

SENTENCES = {
    "cp1252": [
        "Le colis est arrivé en retard, et la boîte était déjà ouverte.",
        "Très bon café, livré à temps. Je le recommande à tous mes collègues.",
        "Die Größe stimmt nicht, und für 25 € hätte ich mehr erwartet.",
    ],
    "cp1251": [
        "Посылка пришла с опозданием, и коробка была уже открыта.",
        "Очень хороший кофе, доставили вовремя. Советую всем коллегам.",
        "Размер не подошёл, а за такие деньги я ожидал большего.",
    ],
    "cp1250": [
        "Paczka przyszła z opóźnieniem, a pudełko było już otwarte.",
        "Bardzo dobra kawa, dostarczona na czas. Polecam ją wszystkim współpracownikom.",
        "Rozmiar się nie zgadza, a za takie pieniądze spodziewałem się czegoś więcej.",
    ],
    "gbk": [
        "包裹送到得很晚，而且盒子已经被打开了。",
        "咖啡非常好，按时送到。我会推荐给所有的同事。",
        "尺寸不合适，这个价格我本来期望更好的质量。",
    ],
    "cp932": [
        "荷物が遅れて届き、箱はすでに開いていました。",
        "とても良いコーヒーで、時間どおりに届きました。",
        "サイズが合わず、この値段ならもっと期待していました。",
    ],
}

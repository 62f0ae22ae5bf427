import torch.nn.functional as F

import opstudy

CASE = {"shape": [2, 3, 8, 8], "mode": "avg", "window": 2}


def pool(t):
    return F.avg_pool2d(t.x, 2)


def get_first_row(runner, family="pooling", case=CASE, **options):
    options = {"device": "cpu", "timed": False} | options
    return opstudy.study(family, cases=[case], runners=[runner], **options).rows[0]

BlogitsJ0ç]>Ç½>öyz>€
¿ÒÄ¿½İü±>Å¯ş¾Ÿh>ƒÙ’¾‡ôR¾A7?küã=bsaved by onnxproof